"""Normalisations, each joined with the memory-bound step beside it."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .casting import into
from .fused import Fused

EPSILON = 1e-6
# With channels last, torch's CPU GroupNorm sums pixel by pixel, and is 3e-4 off at 512 px. Past
# this many pixels the statistics are taken here, in strips of so many values.
MAX_SUMMED_PIXELS, STRIP_VALUES = 64 * 64, 1 << 20


@Fused
def residual_norm(
    stream: Tensor,
    update: Tensor | None,
    gate: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Add `gate · update` to the stream; return it, and `LayerNorm(it) · scale + shift` in `dtype`.

    The stream is float32 (batch, tokens, width). Gate, scale and shift are (batch or 1, 1, width).
    """
    if update is not None:
        stream = stream + update if gate is None else torch.addcmul(stream, gate, update)
    normed = F.layer_norm(stream, stream.shape[-1:], eps=EPSILON)
    return stream, into(torch.empty_like(normed, dtype=dtype), torch.addcmul, shift, normed, scale)


@Fused
def group_norm_silu(x: Tensor, weight: Tensor, bias: Tensor, groups: int) -> Tensor:
    """Return SiLU(GroupNorm(x)) for x of shape (batch, channels, height, width)."""
    large = x.is_cpu and x.dtype == torch.float32 and x[0, 0].numel() > MAX_SUMMED_PIXELS
    if large and not torch.is_grad_enabled():
        strips = x.split(1 + STRIP_VALUES // x[:, :, 0].numel(), 2)
        return group_norm_silu_over(strips, weight, bias, groups)(x)
    normed = F.group_norm(x, groups, weight.to(x.dtype), bias.to(x.dtype), EPSILON)
    return F.silu(normed, inplace=not torch.is_grad_enabled())


def group_norm_silu_over(
    strips: Sequence[Tensor], weight: Tensor, bias: Tensor, groups: int
) -> Callable[[Tensor], Tensor]:
    """Return `group_norm_silu` for any part of an image, with the statistics of all its strips."""

    def variance_and_mean(x: Tensor) -> Tensor:
        pixels = x.float().permute(0, 2, 3, 1).flatten(1, 2)
        mean = pixels.mean(1)
        return torch.stack([(pixels - mean[:, None]).square_().mean(1), mean])

    moments = torch.stack([variance_and_mean(x) for x in strips], -1)
    variances, means = moments.unflatten(2, (groups, -1))
    rows = moments.new_tensor([x.shape[2] for x in strips])

    def per_group(values: Tensor) -> Tensor:
        return (values * rows / rows.sum()).sum(-1, keepdim=True).mean(-2, keepdim=True)

    mean = per_group(means)
    variance = per_group(variances + (means - mean).square())
    scale = weight.to(mean).view(groups, -1, 1) * (variance + EPSILON).rsqrt()
    shift = bias.to(mean).view(groups, -1, 1) - mean * scale
    scale, shift = (x.view(len(x), -1, 1, 1) for x in (scale, shift))
    return lambda x: F.silu(torch.addcmul(shift, x, scale), inplace=True).to(x.dtype)
