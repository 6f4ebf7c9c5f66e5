"""The scales that one forward pass covers, and block-causal attention over them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import torch
from torch import Tensor

from ...kernels.attention import Attention
from ...kernels.rotary import rope_frequencies
from .schedule import Schedule

# One block's keys and values, (2, batch, heads, tokens, size).
KVCache = Tensor
# Attends from queries to the keys that they may see. A cache with a batch of one serves the whole
# batch, and it may be on another device.
Pattern = Callable[[Attention, Tensor, KVCache], Tensor]


def leading_tokens(kv: KVCache, count: int, query: Tensor) -> KVCache:
    """Return a cache's first tokens, on the queries' device and for each entry of their batch."""
    return kv[:, :, :, :count].to(query.device).expand(-1, len(query), -1, -1, -1)


@dataclass(frozen=True)
class BlockCausal:
    """Each run of `sizes` queries reads the keys up to its entry of `ends`, with no mask."""

    sizes: Sequence[int]
    ends: Sequence[int]

    def __call__(self, attention: Attention, query: Tensor, kv: KVCache) -> Tensor:
        keys, values = leading_tokens(kv, self.ends[-1], query)
        if len(self.sizes) == 1:
            return attention(query, keys, values)
        parts = zip(query.split(list(self.sizes), dim=2), self.ends, strict=True)
        return torch.cat([attention(x, keys[:, :, :n], values[:, :, :n]) for x, n in parts], dim=1)


@lru_cache(4)
@torch.inference_mode(False)
def _all_frequencies(schedule: Schedule, head_size: int) -> Tensor:
    positions = map(schedule.positions, range(len(schedule)))
    cells = [torch.cartesian_prod(*map(torch.tensor, own)) for own in positions]
    return rope_frequencies(torch.cat(cells), (head_size // 4,) * 2)


class ScaleRange:
    """The token positions of consecutive scales: all in training, one at a time in sampling.

    With `recompute`, training keeps only each block's input, and runs it again for gradients. With
    `kept`, it runs only on some tokens of each scale, given by their indices within the scale.
    """

    def __init__(
        self,
        schedule: Schedule,
        scales: range,
        head_size: int,
        device: torch.device,
        recompute: bool,
        kept: Sequence[Tensor] | None = None,
    ) -> None:
        self.scales = scales
        self.recompute = recompute
        self.sizes = [schedule.sizes[s] for s in scales] if kept is None else list(map(len, kept))
        first, *ends = accumulate(self.sizes, initial=schedule.starts[scales.start])
        # Where its tokens lie in the KV cache, and in the sequence of all scales.
        self.tokens = slice(first, ends[-1])
        self.index: slice | Tensor = self.tokens
        if kept is not None:
            starts = schedule.starts[scales.start : scales.stop]
            self.index = torch.cat([a + own for a, own in zip(starts, kept, strict=True)])
        self.freqs_cis = _all_frequencies(schedule, head_size)[self.index].to(device)
        self.index = self.tokens if isinstance(self.index, slice) else self.index.to(device)
        self.levels = torch.tensor(scales).repeat_interleave(torch.tensor(self.sizes)).to(device)
        self.attend: Pattern = BlockCausal(self.sizes, ends)
        # The same two for a condition's cache, which holds the same tokens as the image's.
        self.condition_tokens: slice | Tensor = self.tokens
        self.attend_condition: Pattern = self.attend
