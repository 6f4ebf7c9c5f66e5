"""Images of which condition each token followed: a map per step or scale, and a sheet of them."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ..files.images import from_pillow, to_pillow
from .geometry import Size
from .kinds import KINDS, kind_named
from .routing import Router

Colour = tuple[float, ...]

# Stands among the kinds for a source image, which decides a token in place of the model.
SOURCE = "forced by the source"
WHITE, BLACK, BACKGROUND = (1.0, 1.0, 1.0), (0.0, 0.0, 0.0), (40, 44, 52)
STRIPE_PIXELS = 32
SHEET_WIDTH, GAP, FONT_SIZE, LINE = 768, 16, 30, 42
# A longer run shows this many of its steps, evenly spread.
MAX_PANELS = 64
# A map of a taller image is squeezed to this height over width.
TALLEST = 4


def colours_of(kinds: Sequence[str]) -> list[Colour]:
    """Return each kind's own colour, or for a repeat the one farthest from all that are in use."""
    colours: list[Colour] = []
    reserved = [WHITE, BLACK, *(kind.colour for kind in KINDS.values())]
    for kind in kinds:
        colour: Colour = WHITE if kind == SOURCE else kind_named(kind).colour
        if colour in colours:
            spare = itertools.product((0.0, 0.25, 0.5, 0.75, 1.0), repeat=3)
            colour = max(
                (x for x in spare if max(x) > 0.5 and x not in reserved),
                key=lambda x: min(math.dist(x, y) for y in (WHITE, BLACK, *colours)),
            )
        colours.append(colour)
    return colours


def selection_map(shares: Tensor, kinds: Sequence[str], size: Size) -> Tensor:
    """Colour each token by its condition, as (batch, 3, *size).

    Conditions that share a token are stripes, as wide as their shares. It darkens to black as
    their sum falls below 1.
    """
    shares = F.interpolate(shares.float().cpu(), size, mode="nearest-exact")
    diagonal = torch.arange(size[0])[:, None] + torch.arange(size[1])
    phase, total = (diagonal % STRIPE_PIXELS + 0.5) / STRIPE_PIXELS, shares.sum(0)
    shown = (shares.cumsum(0)[:-1] < phase * total).sum(0)
    colours = torch.tensor(colours_of(kinds), dtype=torch.float32)
    return (colours[shown] * total.clamp_max(1)[..., None]).movedim(-1, 1)


@dataclass(frozen=True)
class Selection:
    """Which condition each token of one image followed.

    `shares` holds (conditions, height, width) under each step's or scale's label, or None where
    nothing acted. `size` is the image's shape, and `hints` are the maps as the model received them.
    """

    title: str
    size: Size = (64, 64)
    kinds: Sequence[str] = ()
    shares: Mapping[str, Tensor | None] = field(default_factory=dict)
    hints: Sequence[Tensor] = ()

    def fitted_maps(self) -> Tensor:
        """Return the maps as one batch, or a black image if there are none."""
        return torch.cat([x[:1].cpu() for x in self.hints] or [torch.zeros(1, 3, *self.size)])

    def panel(self, label: str, size: Size) -> Tensor:
        """Return one step's or scale's map, (3, *size)."""
        if (shares := self.shares[label]) is None:
            return torch.zeros(3, *size)
        return selection_map(shares[:, None], self.kinds, size)[0]

    def legend(self) -> dict[str, list[Colour]]:
        """Return the stripes of each swatch, by its name. Conditions of one kind are numbered."""
        kinds, colours, legend = self.kinds, colours_of(self.kinds), {}
        for index, kind in enumerate(kinds):
            number = f" {kinds[: index + 1].count(kind)}" * (kinds.count(kind) > 1)
            legend[kind + number] = [colours[index]]
        steps = self.shares.values()
        if any(x is not None and (x > 0).sum(0).max() > 1 for x in steps):
            legend["stripes: shared"] = colours
        if any(x is None or x.sum(0).min() < 1e-3 for x in steps):
            legend["no control"] = [BLACK]
        return legend

    def sheet(self) -> Tensor:
        """Return the title, the legend and the labelled maps in one image, (1, 3, rows, width)."""
        labels, title = list(self.shares), self.title
        if (stride := math.ceil(len(labels) / MAX_PANELS)) > 1:
            labels, title = labels[::stride], f"{title}\nOne step in {stride} is shown"
        font, swatch = ImageFont.load_default(FONT_SIZE), FONT_SIZE
        texts = [((GAP, GAP + LINE * i), line, font) for i, line in enumerate(title.splitlines())]
        images, x, y = [], GAP, GAP + LINE * len(texts)
        for name, colours in self.legend().items():
            width = swatch + GAP // 2 + round(font.getlength(name))
            if x > GAP and x + width > SHEET_WIDTH - GAP:
                x, y = GAP, y + LINE
            stripes = torch.tensor(colours).float().T.repeat(1, 3)[None, :, None]
            images.append(((x, y), F.interpolate(stripes, (swatch, swatch))[0]))
            texts.append(((x + swatch + GAP // 2, y), name, font))
            x += width + 2 * GAP
        bottom = top = y + LINE * bool(images)

        aspect = min(self.size[0] / self.size[1], TALLEST)
        columns = max(3, math.ceil(math.sqrt(len(labels) * min(aspect, 2))))
        pitch = (SHEET_WIDTH - GAP) // columns
        size = (max(1, round((pitch - GAP) * aspect)), pitch - GAP)
        font = ImageFont.load_default(min(FONT_SIZE, pitch // 5))
        line = LINE * min(FONT_SIZE, pitch // 5) // FONT_SIZE
        for index, label in enumerate(labels):
            x, y = GAP + index % columns * pitch, top + index // columns * (GAP + line + size[0])
            texts.append(((x, y + GAP), label, font))
            images.append(((x, y + GAP + line), self.panel(label, size)))
            bottom = y + GAP + line + size[0]

        sheet = Image.new("RGB", (SHEET_WIDTH, bottom + GAP), BACKGROUND)
        for corner, image in images:
            sheet.paste(to_pillow(image), corner)
        for corner, text, font in texts:
            ImageDraw.Draw(sheet).text(corner, text, "white", font)
        return from_pillow(sheet)


def step_selection(router: Router, policy: str, shares: Sequence[Tensor | None]) -> Selection:
    """Return the selection of a denoising run, from each step's shares."""
    labelled = {f"step {step}": x for step, x in enumerate(shares, 1)}
    kinds, (height, width) = [c.kind for c in router.conditions], router.hints[0].shape[-2:]
    title = f"Selection by step, policy {policy}"
    return Selection(title, (height, width), kinds, labelled, router.hints)
