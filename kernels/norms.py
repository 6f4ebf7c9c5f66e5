"""Normalisations, each joined with the memory-bound step beside it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .fused import Fused

EPSILON = 1e-6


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

    The stream is float32 (rows, tokens, width). Gate, scale and shift are (rows or 1, 1, width).
    """
    if update is not None:
        stream = stream + update if gate is None else torch.addcmul(stream, gate, update)
    normed = F.layer_norm(stream, stream.shape[-1:], eps=EPSILON)
    return stream, torch.addcmul(shift, normed, scale).to(dtype)


@Fused
def group_norm_silu(x: Tensor, weight: Tensor, bias: Tensor, groups: int) -> Tensor:
    """Return SiLU(GroupNorm(x)) for x of shape (batch, channels, height, width)."""
    normed = F.group_norm(x, groups, weight.to(x.dtype), bias.to(x.dtype), EPSILON)
    return F.silu(normed, inplace=not torch.is_grad_enabled())
