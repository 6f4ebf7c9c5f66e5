"""Reading a source image and its mask, with little work on the pixels that an edit leaves alone."""

import contextlib
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from ..conditions.geometry import Box
from ..conditions.maps import load_mask
from ..files.images import DAMAGE, ImageLike, as_pixels, name_of, split_alpha
from .crops import expanded


def _small_mask(image: Image.Image) -> Tensor | None:
    """Read a mask that is mostly black, by converting only the part around its strokes."""
    is_opaque = image.mode in ("1", "L", "RGB") and not image.has_transparency_data
    if not is_opaque or image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        return None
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


def _read_mask(mask: ImageLike | None) -> Tensor | None:
    found = None
    # Whatever is wrong with a mask, `load_mask` reports it.
    with contextlib.suppress(*DAMAGE, Image.DecompressionBombError):
        if isinstance(mask, str | Path):
            with Image.open(Path(mask).expanduser()) as file:
                found = _small_mask(file)
        elif isinstance(mask, np.ndarray) and mask.ndim == 2 and mask.dtype in (np.uint8, bool):
            found = _small_mask(Image.fromarray(mask))
        elif isinstance(mask, Image.Image):
            found = _small_mask(mask)
    return load_mask(mask, "nothing changes") if found is None else found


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
    pixels, painted = as_pixels(image, name), _read_mask(mask)
    is_rgb = pixels.ndim == 4 and pixels.shape[1] == 3 and pixels.numel()
    if painted is not None and is_rgb and pixels.dtype == torch.uint8:
        return pixels.cpu(), painted, None
    pixels, alpha = split_alpha(pixels, name)
    return pixels, painted, None if _is_transparency(painted, alpha) else alpha
