"""Rotary positions, and the step from a fused projection to what attention reads."""

import torch
from torch import Tensor

from .casting import into
from .fused import Fused

MIN_LENGTH = 1e-12


def rope_frequencies(positions: Tensor, pairs: tuple[int, ...]) -> Tensor:
    """Return (tokens, Σ pairs, 2) cosines and sines; position axis i turns `pairs[i]` pairs."""
    angles = torch.cat(
        [
            positions[:, axis, None].float() * 10000 ** -(torch.arange(count) / count)
            for axis, count in enumerate(pairs)
        ],
        dim=1,
    )
    return torch.stack([angles.cos(), angles.sin()], dim=-1)


def rotate(x: Tensor, freqs_cis: Tensor) -> Tensor:
    """Turn each adjacent pair of channels of float32 x, (..., tokens, size)."""
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.view_as_complex(freqs_cis)).flatten(-2)


def split_qkv(qkv: Tensor, heads: int) -> Tensor:
    """View (batch, tokens, 3 · width) as (3, batch, heads, tokens, size)."""
    return qkv.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)


@Fused
def attention_inputs(
    qkv: Tensor, bias: Tensor, gain: Tensor, freqs_cis: Tensor, kv: Tensor
) -> Tensor:
    """Return unit queries, and write keys of length `gain` and the values into `kv`.

    `qkv` is (batch, tokens, 3 · width), and may be overwritten. `bias` is (3, 1, heads, 1, size),
    and zero for keys. `gain` is (3, 1, heads, 1, 1), and one for the others. Queries and keys are
    rotated. The result, and each half of `kv`, is (batch, heads, tokens, size).
    """
    parts = split_qkv(qkv, kv.shape[2])
    both = parts[:2] + bias[:2]
    factor = gain[:2] / torch.linalg.vector_norm(both, dim=-1, keepdim=True).clamp_min(MIN_LENGTH)
    query, key = rotate(both, freqs_cis)
    into(kv[0], torch.mul, key, factor[1])
    into(kv[1], torch.add, parts[2], bias[2])
    return into(torch.empty_like(parts[0]), torch.mul, query, factor[0])


attention_inputs.scratch = 1
