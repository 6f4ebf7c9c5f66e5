"""Putting generated pixels back into a source, with no seam."""

import math

import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

# Between these differences, a pixel of a prompt edit goes from unchanged to fully changed.
CHANGE = (0.03, 0.08)
# The most that is put down to a drift in colour. More is a difference in content.
DRIFT = 0.06
# Between these differences, generated pixels stop being a continuation of their surroundings.
CONTINUATION = (0.1, 0.3)
# Local variance below this is flat colour. It is SSIM's constant.
FLAT_VARIANCE = 0.03**2
# Colours are corrected on a grid with this many samples along a latent cell.
SAMPLES = 4
SMOOTHING_STEPS = 4


def ramp(x: Tensor, low: float, high: float) -> Tensor:
    """Return 0 up to `low`, 1 from `high`, and a straight line between."""
    return ((x - low) / (high - low)).clamp(0, 1)


def _shrunk(image: Tensor, known: Tensor, factor: int) -> tuple[Tensor, Tensor]:
    """Return the mean of each block's known pixels, and which blocks have any."""
    size = (math.ceil(image.shape[2] / factor), math.ceil(image.shape[3] / factor))
    total, share = (F.adaptive_avg_pool2d(x, size) for x in (image * known, known))
    return total / share.clamp_min(1e-12), (share > 0).float()


def fill(image: Tensor, known: Tensor) -> Tensor:
    """Continue an image smoothly from the pixels where `known` is 1, from coarse to fine."""
    if max(image.shape[2:]) == 1:
        return image * known
    filled = F.interpolate(fill(*_shrunk(image, known, 2)), image.shape[2:], mode="bilinear")
    for _ in range(SMOOTHING_STEPS):
        filled = F.avg_pool2d(torch.lerp(filled, image, known), 3, 1, 1, count_include_pad=False)
    return torch.lerp(filled, image, known)


def colour_correction(generated: Tensor, source: Tensor, weight: Tensor, cell: float) -> Tensor:
    """Return a generated image's error where `weight` is 0, continued over the rest.

    A drift in colour goes all the way in. A larger error goes as far as the generated colours
    continue those around them, and elsewhere fades over a latent `cell`, so that it does not tint
    a new object.
    """
    step, outside = math.ceil(cell / SAMPLES), (weight == 0).float()
    error, kept = _shrunk(source - generated, outside, step)
    colours = F.adaptive_avg_pool2d(generated, (kept.shape[2], kept.shape[3]))
    drift = error.clamp(-DRIFT, DRIFT)
    drift, rest, around = fill(torch.cat([drift, error - drift, colours], 1), kept).split(3, 1)
    is_new = ramp((colours - around).abs().amax(1, keepdim=True), *CONTINUATION)
    near = 3 * torch.from_numpy(ndimage.gaussian_filter(kept.numpy(), cell / step, axes=(2, 3)))
    correction = drift + near.clamp(max=1).maximum(1 - is_new) * rest
    return F.interpolate(correction, source.shape[2:], mode="bilinear")


def _local_mean(image: Tensor, radius: int) -> Tensor:
    return torch.from_numpy(ndimage.uniform_filter(image.numpy(), 2 * radius + 1, axes=(2, 3)))


def changed_pixels(edited: Tensor, reconstructed: Tensor, cell: float) -> Tensor:
    """Return where an edit differs from the VAE's own copy of the source, feathered outwards."""
    changed = ramp((edited - reconstructed).abs().amax(1, keepdim=True), *CHANGE)
    radius = math.ceil(cell / 4)
    grown = F.max_pool2d(changed, 2 * radius + 1, 1, radius)
    return F.avg_pool2d(grown, 2 * radius + 1, 1, radius, count_include_pad=False)


def changed_cells(edited: Tensor, source: Tensor) -> Tensor:
    """Return where two latents differ by more than rounding.

    The decoder's norms spread any edit faintly over the whole image, so pixels cannot tell.
    """
    return ((edited - source).abs().amax(1, keepdim=True) > 1e-4).float()


def same_structure(edited: Tensor, reconstructed: Tensor, cell: float) -> Tensor:
    """Return where an edit has kept the local pattern, in whatever colour, from 0 to 1.

    It is SSIM's term for contrast and structure.
    """
    radius, images = math.ceil(cell / 2), torch.cat([edited, reconstructed, edited - reconstructed])
    variances = _local_mean(images**2, radius) - _local_mean(images, radius) ** 2
    first, second, difference = variances.mean(1, keepdim=True).split(1)
    return (1 - difference / (first + second + FLAT_VARIANCE)).clamp(0, 1)
