"""Reading a source image and its mask, with little work on the pixels that an edit leaves alone."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from ..conditions.geometry import Box
from ..conditions.maps import load_mask
from ..files.images import DAMAGE, ImageLike, as_pixels, name_of, split_alpha
from .crops import expanded

STRIP_ROWS = 32


def _in_strips(image: Image.Image) -> Tensor | None:
    """Read 8-bit RGB a strip at a time. Pillow would make three copies of the whole."""
    if image.mode != "RGB":
        return None
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    for top in range(0, image.height, STRIP_ROWS):
        bottom = min(top + STRIP_ROWS, image.height)
        pixels[top:bottom] = np.asarray(image.crop((0, top, image.width, bottom)))
    return torch.from_numpy(pixels).permute(2, 0, 1)[None]


def _small_mask(image: Image.Image) -> Tensor | None:
    """Read a mask that is mostly black, by converting only the part around its strokes."""
    left, top, right, bottom = image.getbbox() or (0, 0, *image.size)
    strokes, whole = Box(top, left, bottom, right), (image.height, image.width)
    # With this much black around them, coloured strokes are not taken for a photograph.
    box = expanded(strokes, 2 * max(strokes.size), whole)
    if box.size == whole:
        return None
    part = load_mask(image.crop((box.left, box.top, box.right, box.bottom)))
    assert part is not None
    # The system backs NumPy's zeros with memory only where they are written.
    mask = torch.from_numpy(np.zeros((1, 1, *whole), np.float32))
    box.of(mask).copy_(part)
    return mask


def _if_plain(read: Callable[[Image.Image], Tensor | None], image: Any) -> Tensor | None:
    """Apply a quick reader to an opaque, upright image. Faults are left to the general readers."""
    with contextlib.suppress(*DAMAGE, Image.DecompressionBombError):
        if isinstance(image, str | Path):
            with Image.open(Path(image).expanduser()) as file:
                return _if_plain(read, file)
        if isinstance(image, np.ndarray) and image.ndim == 2 and image.dtype in (np.uint8, bool):
            return read(Image.fromarray(image))
        if isinstance(image, Image.Image) and image.mode in ("1", "L", "RGB"):
            is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
            return read(image) if is_upright and not image.has_transparency_data else None
    return None


def _is_transparency(mask: Tensor | None, alpha: Tensor | None) -> bool:
    """Tell whether an image is transparent just where its mask is, as the mask editor saves it."""
    if mask is None or alpha is None or mask.shape != alpha.shape:
        return False
    return bool((mask + alpha).sub_(1).abs_().max() < 0.01)


def read_source(
    image: ImageLike, mask: ImageLike | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return a `Source`'s image, mask and alpha. 8-bit RGB with a mask stays in 8 bits."""
    name = name_of(image, "source image")
    if (pixels := _if_plain(_in_strips, image)) is None:
        pixels = as_pixels(image, name)
    if (painted := _if_plain(_small_mask, mask)) is None:
        painted = load_mask(mask, "nothing changes")
    is_rgb = pixels.ndim == 4 and pixels.shape[1] == 3 and pixels.numel()
    if painted is not None and is_rgb and pixels.dtype == torch.uint8:
        return pixels.cpu(), painted, None
    pixels, alpha = split_alpha(pixels, name)
    return pixels, painted, None if _is_transparency(painted, alpha) else alpha
