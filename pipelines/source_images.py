"""Reading a source image with its mask and its alpha."""

import torch
from torch import Tensor

from ..conditions.maps import load_mask
from ..files.images import ImageLike, as_pixels, name_of, split_alpha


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
    pixels, painted = as_pixels(image, name), load_mask(mask, "nothing changes")
    is_rgb = pixels.ndim == 4 and pixels.shape[1] == 3 and pixels.numel()
    if painted is not None and is_rgb and pixels.dtype == torch.uint8:
        return pixels.cpu(), painted, None
    pixels, alpha = split_alpha(pixels, name)
    return pixels, painted, None if _is_transparency(painted, alpha) else alpha
