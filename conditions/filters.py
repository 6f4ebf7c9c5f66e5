"""Condition maps that need no model. Images are (batch, 3, height, width) in [0, 1]."""

import inspect
import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from .canny import canny_edges
from .geometry import resize

LUMA = (0.299, 0.587, 0.114)


def canny(images: Tensor, low: float = 100, high: float = 200) -> Tensor:
    """Return the Canny edges of the 8-bit colour image, white on black."""
    pixels = (images.detach().float() * 255).round_().clamp_(0, 255).byte().cpu().numpy()
    edges = np.stack([canny_edges(image, low, high) for image in pixels])
    return torch.from_numpy(edges)[:, None].to(images).expand(-1, 3, -1, -1)


def blur(images: Tensor, radius: float = 5) -> Tensor:
    """Return a Gaussian blur whose standard deviation is `radius` pixels."""
    pixels = images.detach().float().cpu().numpy()
    blurred = ndimage.gaussian_filter(pixels, radius, mode="mirror", axes=(2, 3))
    return torch.from_numpy(blurred).to(images)


def grey(images: Tensor) -> Tensor:
    """Return the luma, on three channels."""
    luma = (images * images.new_tensor(LUMA).view(3, 1, 1)).sum(1, keepdim=True)
    return luma.expand(-1, 3, -1, -1)


def palette(images: Tensor, cells: float = 8) -> Tensor:
    """Return flat blocks of colour, `cells` of them along the short side."""
    size = images.shape[-2:]
    rows, columns = (max(1, round(side * cells / min(size))) for side in size)
    return F.interpolate(resize(images, (rows, columns)), size, mode="nearest-exact")


def soft_edges(images: Tensor, softness: float = 1) -> Tensor:
    """Return the colour gradient's size after a blur; a step of half the range is white."""
    padded = F.pad(blur(images, softness), (1, 1, 1, 1), mode="replicate")
    across = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]
    down = padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
    slope = torch.hypot(across, down).amax(1, keepdim=True) / 2
    return (2 * math.sqrt(2 * math.pi) * softness * slope).clamp(0, 1).expand(-1, 3, -1, -1)


def sketch(images: Tensor, softness: float = 1) -> Tensor:
    """Return the soft edges above one half, white on black."""
    return (soft_edges(images, softness) > 0.5).float()


PREPROCESSORS: dict[str, Callable[..., Tensor]] = {
    "canny": canny,
    "blur": blur,
    "grey": grey,
    "palette": palette,
    "sketch": sketch,
    "soft_edge": soft_edges,
}


def default_settings(kind: str) -> dict[str, float]:
    """Return the settings that a kind's preprocessor uses unless told otherwise."""
    if kind not in PREPROCESSORS:
        return {}
    _, *settings = inspect.signature(PREPROCESSORS[kind]).parameters.values()
    return {setting.name: setting.default for setting in settings}
