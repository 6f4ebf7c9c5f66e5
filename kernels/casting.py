"""Elementwise operations that write straight into a tensor of another type."""

from collections.abc import Callable

import torch
from torch import Tensor


def into(out: Tensor, operation: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """Write `operation(*operands)` into `out`: one kernel, where a cast or a copy makes two."""
    # `out=` has no gradient, and torch does not promise that MPS casts to it.
    if torch.is_grad_enabled() or out.is_mps:
        return out.copy_(operation(*operands))
    return operation(*operands, out=out)
