"""The parts of an image that are generated one at a time: the whole of it, or its crops."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..conditions.geometry import Box, Crop, Frame, Size, interpolate, resize_mask
from ..conditions.maps import FAINT
from ..files.images import clean_image
from .crops import crop_around, feathered, find_regions
from .padding import continue_edges, find_original, split_mask
from .source import Source
from .stitching import changed_pixels, colour_correction, same_structure


@dataclass(frozen=True, eq=False)
class Tile:
    """One generation's part of the output.

    `placed` is the source on the frame's canvas, and its first `forced` scales are kept. `weight`,
    of the frame's size, is how much of each pixel is replaced. `detail` is the share that the
    result keeps of what the VAE and resizing lose of the source. At 1, the source only gains the
    difference between the edit and its own reconstruction.
    """

    frame: Frame
    placed: Tensor | None = None
    forced: float = 0
    weight: Tensor | None = None
    detail: float = 0
    is_prompt_edit: bool = False
    is_padding: bool = False

    def gate(self, grid: Size) -> Tensor | None:
        """Return where the latent may change. A faint mask blends in pixels, so it opens fully."""
        if self.weight is None:
            return None
        weight = Frame(self.frame.size, self.frame.canvas).place(self.weight, resize_mask)
        gate = F.adaptive_avg_pool2d(weight, grid)
        return gate / gate.max()

    def within(self, cells: Tensor) -> "Tile":
        """Return the tile, confined to some of its latent's cells."""
        inside = self.frame.take(resize_mask(cells, self.frame.canvas), resize_mask)
        return replace(self, weight=inside if self.weight is None else inside * self.weight)

    def stitch(
        self, output: Tensor, generated: Tensor, reconstructed: Tensor | None, cell: float
    ) -> bool:
        """Blend a generated canvas into the output, in place, and tell whether it changed that.

        `reconstructed` is the VAE's own copy of `placed`, for a tile that keeps `detail`.
        """
        frame, weight = self.frame, self.weight
        part = frame.part_of(output)
        if self.placed is None or weight is None:
            part.copy_(frame.take(generated))
            return True

        # The images are compared at the lower of the model's resolution and the source's.
        small = Frame(min(frame.size, frame.inner), frame.canvas)
        cell *= small.size[0] / frame.inner[0]
        generated, source = small.take(generated), small.take(self.placed)
        detail = torch.zeros_like(source[:, :1])
        if reconstructed is not None:
            reconstructed, detail = small.take(reconstructed), detail + self.detail
            if self.is_prompt_edit:
                detail *= same_structure(generated, reconstructed, cell)
                changed = changed_pixels(generated, reconstructed, cell)
                weight = weight * resize_mask(changed, frame.size)
            generated = generated + detail * (source - reconstructed)
        correction = colour_correction(generated, source, resize_mask(weight, small.size), cell)

        # What is kept of the source is taken off here, and put back at its own resolution.
        generated, pixels = generated + correction - detail * source, clean_image(part)
        edited = interpolate(generated, frame.size)
        if reconstructed is not None:
            edited.addcmul_(resize_mask(detail, frame.size), pixels)
        pixels.lerp_(edited.clamp_(0, 1), weight)
        part.copy_(pixels if part.is_floating_point() else pixels.mul_(255).round_())
        return bool(weight.any())

    def reveal(self, alpha: Tensor) -> None:
        """Make the replaced part opaque, in place, if it is mostly transparent and would not show.

        Otherwise the mask only spills over a cut-out's edge, which stays as it is.
        """
        if self.weight is None or self.is_prompt_edit:
            return
        part = self.frame.part_of(alpha)
        if part[self.weight > self.weight.max() / 2].median() < FAINT:
            part.add_(self.weight * (1 - part))


def source_tiles(
    source: Source, size: Size, canvas_for: Callable[[Size], Size], scales: int
) -> Iterator[Tile]:
    """Yield the tiles that change one source image. One that stays untouched has none."""
    image, whole, forced = source.image, Frame(size, canvas_for(size)), source.forced_scales(scales)
    if forced == scales:
        return
    edit = source.kept_detail, bool(source.prompt)
    if source.mask is None:
        yield Tile(whole, whole.place(image), forced, None, *edit)
        return

    mask, padding = source.mask, None
    if original := find_original(image, mask):
        padding, mask = split_mask(mask, original)

    def place(frame: Frame) -> Tensor:
        part = clean_image(frame.part_of(image))
        placed = Frame(frame.size, frame.canvas).place(part)
        return placed if padding is None else continue_edges(placed, padding, frame)

    if padding is not None:
        weight = feathered(padding * (source.mask > FAINT), source.grow, source.feather)
        yield Tile(
            whole, place(whole), source.forced_scales(scales, padding=True), weight, is_padding=True
        )
    for region in find_regions(mask, source.grow + source.feather, source.context):
        box = crop_around(region, source.context, size, canvas_for)
        frame = Frame(box.size, canvas_for(box.size), Crop(box, size))
        weight = torch.zeros(1, 1, *box.size)
        within = Box(*(edge - corner for edge, corner in zip(region, 2 * box[:2], strict=True)))
        within.of(weight).copy_(feathered(region.of(mask), source.grow, source.feather))
        yield Tile(frame, place(frame), forced, weight, *edit)
