"""Resizing and cropping images and masks, as (batch, channels, height, width) in [0, 1]."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Size = tuple[int, int]
Resizer = Callable[[Tensor, Size], Tensor]


def interpolate(image: Tensor, size: Size, mode: str = "bicubic") -> Tensor:
    """Resize with antialiasing. The result may overshoot."""
    # torch's antialiasing gives wrong values for an output that is one pixel wide.
    if size[1] == 1 < size[0]:
        return interpolate(image.mT, (1, size[0]), mode).mT
    return F.interpolate(image, size, mode=mode, antialias=True)


def resize(image: Tensor, size: Size) -> Tensor:
    """Resize smoothly."""
    return image if image.shape[-2:] == size else interpolate(image, size).clamp(0, 1)


def stretch(mask: Tensor, image: Tensor) -> Tensor:
    """Give a mask its image's aspect ratio, as ComfyUI's nodes do."""
    (rows, columns), (height, width) = mask.shape[-2:], image.shape[-2:]
    if rows * width == columns * height:
        return mask
    factor = max(1, min(rows / height, columns / width))
    return resize_mask(mask, (round(height * factor), round(width * factor)))


def resize_mask(mask: Tensor, size: Size) -> Tensor:
    """Resize without ringing, so that what is unpainted stays exactly zero."""
    return mask if mask.shape[-2:] == size else interpolate(mask, size, "bilinear").clamp(0, 1)


def cover(mask: Tensor, size: Size) -> Tensor:
    """Stretch a mask to a size. Enlarging repeats its pixels, so that it does not spread."""
    mask = resize_mask(mask, (min(mask.shape[2], size[0]), min(mask.shape[3], size[1])))
    return mask if mask.shape[-2:] == size else F.interpolate(mask, size, mode="nearest-exact")


def _inside(shape: Size, bounds: Size) -> Size:
    """Return the largest size of this shape that fits the bounds."""
    factor = min(bounds[0] / shape[0], bounds[1] / shape[1])
    return max(1, round(shape[0] * factor)), max(1, round(shape[1] * factor))


def _centre(image: Tensor, size: Size) -> Tensor:
    top, left = (image.shape[-2] - size[0]) // 2, (image.shape[-1] - size[1]) // 2
    return image[..., top : top + size[0], left : left + size[1]]


def crop_to_shape(image: Tensor, shape: Size) -> Tensor:
    """Return the largest central part with the aspect ratio of `shape`."""
    return _centre(image, _inside(shape, (image.shape[-2], image.shape[-1])))


class Box(NamedTuple):
    """A rectangle of pixels. Its bottom and right lie just outside it."""

    top: int
    left: int
    bottom: int
    right: int

    @property
    def size(self) -> Size:
        """Its height and width."""
        return self.bottom - self.top, self.right - self.left

    def of(self, image: Tensor) -> Tensor:
        """Return a view of this part of an image."""
        return image[..., self.top : self.bottom, self.left : self.right]


class Crop(NamedTuple):
    """A box in an image of the size `whole`."""

    box: Box
    whole: Size

    def of(self, image: Tensor, size: Size) -> Tensor:
        """Return this part of an image of any resolution, to within half a pixel of `size`."""
        image = crop_to_shape(image, self.whole)
        shares = [edge / side for edge, side in zip(self.box, 2 * self.whole, strict=True)]
        top, left, bottom, right = shares
        box = Box(*(round(x * side) for x, side in zip(shares, 2 * image.shape[-2:], strict=True)))
        if image.shape[-2:] == self.whole or (box.size[0] >= size[0] and box.size[1] >= size[1]):
            return box.of(image)
        affine = [[right - left, 0, left + right - 1], [0, bottom - top, top + bottom - 1]]
        grid = F.affine_grid(torch.tensor([affine] * len(image)), [len(image), 1, *size], False)
        return F.grid_sample(image, grid, padding_mode="border", align_corners=False)


@dataclass(frozen=True)
class Frame:
    """Places an image of the `size` asked for in the middle of the `canvas` that a model draws.

    Nothing is stretched, and the output lines up with what was placed. With a `crop`, the output
    is that part of a larger image, and the same part is taken from all that is placed.
    """

    size: Size
    canvas: Size
    crop: Crop | None = None

    @cached_property
    def inner(self) -> Size:
        """The part of the canvas that becomes the output."""
        return _inside(self.size, self.canvas)

    def part_of(self, output: Tensor) -> Tensor:
        """Return a view of what it covers in an image of the whole output's size."""
        return self.crop.box.of(output) if self.crop else output

    def place(self, image: Tensor, resizer: Resizer = resize) -> Tensor:
        """Crop to the output's shape, resize, and continue the borders to the canvas's edge."""
        part = self.crop.of(image, self.inner) if self.crop else crop_to_shape(image, self.size)
        fitted = resizer(part, self.inner)
        rows, columns = (full - part for full, part in zip(self.canvas, self.inner, strict=True))
        padding = (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)
        return F.pad(fitted, padding, mode="replicate")

    def take(self, canvas: Tensor, resizer: Resizer = resize) -> Tensor:
        """Undo `place`."""
        return resizer(_centre(canvas, self.inner), self.size)
