"""The attention interface that models call, and torch's implementation of it."""

from typing import Protocol

import torch.nn.functional as F
from torch import Tensor


class Attention(Protocol):
    """softmax(q·kᵀ/√size)·v: (batch, heads, tokens, size) in, (batch, tokens, width) out."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """Attend. `mask` is added to the scores."""


def torch_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
) -> Tensor:
    """Attend through whichever fused back end torch has for these tensors."""
    return F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """View (batch, tokens, width) as (batch, heads, tokens, size)."""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def plain_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
) -> Tensor:
    """Attend with the scores in memory. On short sequences its CPU gradient is the faster one."""
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    weights = (scores if mask is None else scores + mask).softmax(-1)
    return (weights @ value).transpose(1, 2).flatten(2)
