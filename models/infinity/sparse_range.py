"""Some tokens of one scale, with local attention that needs no mask and no compiler.

The tokens are split into tiles of equal count. Each tile gathers the same number of keys, those
nearest to it, so that all tiles are one batch for any attention back end.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.attention import Attention
from .scale_range import KVCache, ScaleRange, leading_tokens
from .schedule import Schedule

TILES_PER_SIDE = 3
TILES = TILES_PER_SIDE**2
# A tile reads all of the coarse scales, SparVAR's five of 13, and this share of the other keys.
GLOBAL_SCALES, LOCAL_KEYS = 5 / 13, 0.2


@dataclass(frozen=True)
class LocalAttention:
    """Each tile of queries reads its own row of `keys`, which index the cache's first `count`."""

    keys: Tensor
    count: int

    def __call__(self, attention: Attention, query: Tensor, kv: KVCache) -> Tensor:
        def tiled(x: Tensor) -> Tensor:
            """(..., batch, tokens, heads, size) -> (..., batch · tiles, heads, tokens, size)."""
            return x.unflatten(-3, (len(self.keys), -1)).flatten(-5, -4).transpose(-3, -2)

        by_token = leading_tokens(kv, self.count, query).transpose(2, 3)
        keys, values = tiled(by_token.index_select(2, self.keys.flatten()))
        attended = attention(tiled(query.transpose(1, 2)), keys, values)
        return attended.reshape(len(query), query.shape[2], -1)


class TokenPlaces:
    """Where each token of a schedule lies in the image, and which of them the KV cache holds."""

    def __init__(self, schedule: Schedule, device: torch.device) -> None:
        self.schedule = schedule
        sides = [[(torch.arange(n) + 0.5) / n for n in grid] for grid in schedule.grids]
        self.centres = torch.cat([torch.cartesian_prod(*own) for own in sides]).to(device)
        sizes = torch.tensor(schedule.sizes)
        self.grids = torch.tensor(schedule.grids).repeat_interleave(sizes, 0).to(device)
        self.cached = torch.arange(len(self.centres), device=device)
        self.coarse = schedule.starts[round(GLOBAL_SCALES * len(schedule))]

    def in_tiles(self, tokens: Tensor) -> Tensor:
        """Return tokens as (tiles, count): bands of rows, each split by column. Or as one tile."""
        if len(tokens) % TILES:
            return tokens[None]
        bands = tokens.sort().values.view(TILES_PER_SIDE, -1)
        return bands.gather(1, self.centres[bands, 1].argsort(stable=True)).view(TILES, -1)

    def near(self, tiles: Tensor, keys: Tensor | slice) -> LocalAttention:
        """Return attention from each tile to the nearest of some tokens.

        Distance is in cells of the key's own scale, so a coarser scale is seen further.
        """
        low, high = (x[:, None] for x in self.centres[tiles].aminmax(dim=1))
        centres = self.centres[keys]
        beyond = (centres - (low + high) / 2).abs() - (high - low) / 2
        distance = (beyond * self.grids[keys]).amax(-1)
        distance[:, : self.coarse] = -math.inf
        # A tile always reads its own tokens.
        distance.masked_fill_(self._owned(tiles, keys), -math.inf)
        total, share = len(centres), LOCAL_KEYS if len(tiles) > 1 else 1
        count = self.coarse + max(math.ceil(share * (total - self.coarse)), tiles.shape[1])
        return LocalAttention(distance.topk(min(count, total), largest=False).indices, total)

    def _owned(self, tiles: Tensor, keys: Tensor | slice) -> Tensor:
        none = tiles.new_zeros(len(tiles), len(self.centres), dtype=torch.bool)
        return none.scatter_(1, tiles, True)[:, keys]


class SparseRange(ScaleRange):
    """The `chosen` tokens of one whole scale. Their keys follow the first `start` in the cache."""

    def __init__(self, whole: ScaleRange, chosen: Tensor, start: int, places: TokenPlaces) -> None:
        tiles = places.in_tiles(chosen + whole.tokens.start)
        self.scales, self.recompute, self.sizes = whole.scales, False, [len(chosen)]
        self.tokens = slice(start, start + len(chosen))
        self.index = self.condition_tokens = places.cached[self.tokens] = tiles.flatten()
        # Its tokens' indices within the scale, in the order in which they run.
        self.order = self.index - whole.tokens.start
        self.freqs_cis, self.levels = whole.freqs_cis[self.order], whole.levels[: len(chosen)]
        self.attend = places.near(tiles, places.cached[: self.tokens.stop])
        self.attend_condition = places.near(tiles, slice(whole.tokens.stop))
