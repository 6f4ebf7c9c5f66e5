"""The demo Infinity's editing figures: inpainting, outpainting, prompt edits and style."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ponderweaver.conditions import filters, measures
from ponderweaver.conditions.geometry import Box, Size, resize
from ponderweaver.demo.scenes import COLOURS, Scene
from ponderweaver.pipelines.infinity import InfinityPipeline
from ponderweaver.pipelines.source import Source
from ponderweaver.pipelines.tiles import source_tiles
from ponderweaver.training.report import SHEET_COLUMNS, print_table, save_sheet
from ponderweaver.training.similarity import ssim

from .measure_var import VARStudy, colour_is_right

MARGIN = 16
PHOTO = (4000, 6000)
# A source's size, and its mask's side.
MASKS = (
    *(((128, 128), side) for side in (20, 110)),
    *(((512, 512), side) for side in (20, 160, 460)),
    ((2560, 2560), 160),
    *((PHOTO, side) for side in (20, 160, 3600)),
)
# Left, right, top and bottom.
PADDINGS = ((64, 0, 0, 0), (48, 48, 0, 0), (48, 0, 48, 0), (32, 32, 32, 32), (64, 64, 64, 64))
STRENGTHS = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)


def nearest_colours(pixels: Tensor) -> Tensor:
    """Return the index of the object colour of each of (3, count) pixels, or -1 for none."""
    distance, index = torch.cdist(pixels.T, 0.85 * torch.tensor(list(COLOURS.values()))).min(1)
    return torch.where(distance < 0.3, index, -1)


def recoloured(scene: Scene, turn: int) -> Scene:
    """Return a scene's caption and colour, with a colour that no object in it has."""
    shown = nearest_colours(scene.image[0].flatten(1)).add(1).bincount(minlength=len(COLOURS) + 1)
    unused = [name for name, count in zip(COLOURS, shown[1:], strict=True) if count < 20]
    colour = unused[turn % len(unused)]
    return replace(scene, colour=colour, caption=scene.caption.replace(scene.colour, colour))


def padded(image: Tensor, sides: tuple[int, ...]) -> dict[str, Any]:
    """Return the image and mask that ComfyUI's pad node gives."""
    mask = F.pad(torch.zeros_like(image[:, :1]), sides, value=1.0)
    return {"image": F.pad(image, sides, value=0.5), "mask": mask}


def edge_fill(model: InfinityPipeline, image: Tensor, sides: tuple[int, ...]) -> Tensor:
    """Return an image with its padding filled from its edges, which outpainting starts from."""
    given = padded(image, sides)
    output = given["image"].clone()
    (tile,) = source_tiles(Source(**given), output.shape[2:], model.backbone.canvas_for, 13)
    assert tile.placed is not None and tile.weight is not None
    return output.lerp_(tile.frame.take(tile.placed), tile.weight)


def continued_background(scene: Scene, sides: tuple[int, ...]) -> Tensor:
    """Return a scene's background gradient, fitted and continued over its padding."""
    visible = F.max_pool2d(scene.depth, 3, 1, 1)[0, 0] < 0.25
    known, colours = F.pad(visible, sides), scene.image[0][:, visible].T
    points = F.pad(torch.ones_like(known).nonzero() / 128, (0, 1), value=1.0)
    plane = points @ torch.linalg.lstsq(points[known.flatten()], colours).solution
    return plane.clamp(*colours.aminmax(dim=0)).T.reshape(1, 3, *known.shape)


def square_mask(size: Size, side: int, seed: int) -> tuple[Tensor, Box]:
    """Return a mask of one square at a random place, and the square."""
    generator = torch.Generator().manual_seed(seed)
    top, left = (int(torch.randint(full - side, (), generator=generator)) for full in size)
    mask, box = torch.zeros(1, 1, *size), Box(top, left, top + side, left + side)
    box.of(mask).fill_(1)
    return mask, box


def around(box: Box, pixels: int) -> Box:
    """Return a box with a margin."""
    top, left = max(box.top - pixels, 0), max(box.left - pixels, 0)
    return Box(top, left, box.bottom + pixels, box.right + pixels)


def mean(values: Iterable[Any]) -> float:
    """Return the mean of numbers, truth values or one-element tensors."""
    return torch.tensor([float(x) for x in values]).mean().item()


def edge_f1(images: Tensor, others: Tensor) -> float:
    """Return how well two batches' Canny edges agree, within a pixel."""
    return measures.edge_f1(filters.canny(images), filters.canny(others)).mean().item()


class EditingStudy:
    """Edits each unseen scene at the default settings, with its number as the seed."""

    def __init__(self, study: VARStudy) -> None:
        self.study, self.model, self.scenes = study, study.model, study.scenes
        self.targets = [recoloured(scene, index) for index, scene in enumerate(self.scenes)]
        self.captions = [scene.caption for scene in self.scenes]
        self.subjects = [" ".join(["a", *x.removeprefix("a ").split()[:2]]) for x in self.captions]

    def each(self, make: Callable[[Scene], InfinityPipeline], prompts: Sequence[str]) -> Tensor:
        """Return an image per prompt, from the scene of the same number."""
        images = [make(self.scenes[i])(prompt, seed=i).tensors for i, prompt in enumerate(prompts)]
        return torch.cat(images)

    def run(self) -> None:
        """Print every table."""
        for part in (self.inpainting, self.outpainting, self.strengths, self.colours, self.style):
            part()

    def inpainting(self) -> None:
        """A ball of a new colour in a square mask. Sources above 512 px take a quarter of them."""
        rows, sheet = [], dict[str, list[Tensor]]()
        for size, side in MASKS:
            appeared, strayed = [], 0
            for index, scene in enumerate(self.targets[:: 4 if max(size) > 512 else 1]):
                source = F.interpolate(scene.image, size, mode="bilinear")
                mask, box = square_mask(size, side, index)
                inpainter = self.model.with_source(source, mask=mask)
                image = inpainter(f"a {scene.colour} ball", seed=index).tensors
                inside = nearest_colours(resize(box.of(image), (32, 32))[0].flatten(1))
                appeared.append(mean(inside == list(COLOURS).index(scene.colour)) > 0.2)
                changed = image != source
                around(box, MARGIN).of(changed).fill_(False)
                strayed += int(changed.count_nonzero())
                if (size, side) == ((2560, 2560), 160):
                    near = around(box, side).of
                    shown = {"2560 px\nsource": source, "with a\n160 px mask": image}
                    for label, x in (shown | {"close up": near(image)}).items():
                        sheet.setdefault(label, []).append(resize(x, (128, 128)))
            rows.append([f"{size[1]} x {size[0]}", side, len(appeared), mean(appeared), strayed])
        print_table(["Source", "Mask", "Cases", "Ball appears", "Changed beyond 16 px"], rows)
        save_sheet(
            self.study.sheets / "inpainting.jpg", {k: torch.cat(x) for k, x in sheet.items()}
        )

    def outpainted(
        self, sides: tuple[int, ...], prompts: Sequence[str], strength: float = 1.0
    ) -> Tensor:
        """Return the scenes, padded and outpainted."""
        start = partial(self.model.with_source, mask_strength=strength)
        return self.each(lambda x: start(**padded(x.image, sides)), prompts)

    def outpainting(self) -> None:
        """The padding's error against the continued background, with only the subject named."""
        rows, sheet = [], {}
        for sides in PADDINGS:
            images = self.outpainted(sides, self.subjects)
            given = padded(self.study.truth, sides)
            truth = torch.cat([continued_background(scene, sides) for scene in self.scenes])
            errors = 255 * (images - truth).abs()[..., given["mask"][0, 0] > 0].mean((1, 2))
            rows.append([sides, errors.mean().item(), errors.max().item()])
            if sides == (32, 32, 32, 32):
                sheet = {"padded": given["image"], "prompt names\nthe subject": images}
                sheet["empty prompt"] = self.outpainted(
                    sides, [""] * min(len(images), SHEET_COLUMNS)
                )
        print_table(["Left, right, top, bottom", "Mean error, of 255", "Worst scene"], rows)
        save_sheet(self.study.sheets / "outpainting.jpg", sheet)

    def edited(self, mode: str, strength: float, count: int) -> Tensor:
        """Return the first scenes, varied or else with a new colour for their subject."""

        def make(scene: Scene) -> InfinityPipeline:
            mask, prompt = {"mask": scene.subject.float()}, {"prompt": scene.caption}
            settings: dict[str, dict[str, Any]] = {
                "variation": {"strength": strength},
                "inpainting": {"mask_strength": strength, **mask},
                "prompt edit": {"prompt_strength": strength, **prompt},
                "masked prompt edit": {"mask_strength": strength, **mask, **prompt},
            }
            return self.model.with_source(scene.image, **settings[mode])

        prompts = self.captions if mode == "variation" else [x.caption for x in self.targets]
        return self.each(make, prompts[:count])

    def strengths(self) -> None:
        """The likeness to the source by strength, on the first half of the scenes."""
        truth, rows = self.study.truth.tensor_split(2)[0], []
        for mode in ("variation", "inpainting", "prompt edit", "masked prompt edit"):
            images = [self.edited(mode, strength, len(truth)) for strength in STRENGTHS]
            rows.append([mode, *(ssim(x, truth) for x in images)])
            rows.append(["MSE", *(mean(measures.squared_error(x, truth)) for x in images)])
        sides, prompts = (32, 32, 32, 32), self.subjects[: len(truth)]
        images = [self.outpainted(sides, prompts, strength) for strength in STRENGTHS]
        given, filled = (
            images[0],
            torch.cat([edge_fill(self.model, x, sides) for x in truth.split(1)]),
        )
        for name, start in {"outpainting, against the fill": filled, "and the grey": given}.items():
            rows.append([name, *(ssim(x, start) for x in images)])
            rows.append(["MSE", *(mean(measures.squared_error(x, start)) for x in images)])
        print_table(["SSIM at strength", *map(str, STRENGTHS)], rows)

    def colours(self) -> None:
        """Prompt edits of the subject's colour, at the default strength and at AREdit's."""
        edits = {x: self.edited("prompt edit", x, len(self.scenes)) for x in (0.5, 1.0)}
        rows = [[strength, *self.colour_scores(images)] for strength, images in edits.items()]
        header = ["prompt_strength", "New colour", "Edge F1", "Others keep theirs", "Untouched"]
        print_table(header, rows)
        variations = self.edited("variation", Source.strength, SHEET_COLUMNS)
        sheet = {"source": self.study.truth, "variation": variations, "prompt edit": edits[0.5]}
        save_sheet(self.study.sheets / "editing.jpg", sheet)

    def colour_scores(self, images: Tensor) -> list[float]:
        """Score edits of the subject's colour."""
        kept, truth = [], self.study.truth
        for image, scene in zip(images, self.scenes, strict=True):
            others = (scene.depth[0, 0] > 0.3) & ~scene.subject
            before, after = (nearest_colours(x[:, others]) for x in (scene.image[0], image))
            kept += [mean((after == before)[before >= 0]) > 0.8] if (before >= 0).any() else []
        right = mean(map(colour_is_right, images, self.targets))
        return [
            right,
            edge_f1(images, truth),
            mean(kept),
            (images == truth).all(1).float().mean().item(),
        ]

    def style(self) -> None:
        """Each subject in the style of the next scene, against the plain image of the same seed."""
        references, plain = (
            self.study.truth.roll(-1, 0),
            self.each(lambda _: self.model, self.subjects),
        )

        def distances(images: Tensor) -> Tensor:
            return 255 * (images - references).mean((2, 3)).norm(dim=1)

        def styled(**settings: Any) -> Tensor:
            each = iter(references)
            return self.each(lambda _: self.model.with_style(next(each), **settings), self.subjects)

        reseeded = [self.model(x, seed=i + 1).tensors for i, x in enumerate(self.subjects)]
        cases = {"plain": plain, "plain, another seed": torch.cat(reseeded)}
        cases |= {f"strength {s}": styled(strength=s) for s in (0.5, 1.0, 1.5)}
        cases["strength 1.0, keep_layout off"] = styled(keep_layout=False)
        rows = [
            [name, mean(distances(x)), mean(distances(x) < distances(plain)), edge_f1(x, plain)]
            for name, x in cases.items()
        ]
        print_table(["Style", "Colour distance", "Nearer than plain", "Edge F1 with plain"], rows)
        sheet = {"reference": references, "plain": plain, "styled": cases["strength 1.0"]}
        save_sheet(self.study.sheets / "style.jpg", sheet)
