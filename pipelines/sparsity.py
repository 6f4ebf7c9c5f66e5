"""Which tokens of the fine scales run under a sparse preset. The others add nothing to the latent.

As in SparseVAR and LazyVAR, they are the tokens that are still changing. The latent's own detail
predicts that best: a flat region stays flat. How many run is settled before sampling, so that
memory can be planned and the GPU is never waited for.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..models.infinity.quantiser import Quantiser, resize
from ..models.infinity.sparse_range import TILES

# More than any token's detail.
PRIORITY = 1e3
# Fewer tokens would save no time.
MIN_TOKENS = 4 * TILES
# A token is on an edge if a map's brightness spans this much within it.
EDGE_CONTRAST = 0.25


def edge_tokens(hint: Tensor, grid: tuple[int, int]) -> Tensor:
    """Return where a canvas-sized map has an edge, (1, 1, *grid)."""
    grey = hint.mean(1, keepdim=True)
    high, low = (F.adaptive_max_pool2d(sign * grey, grid) for sign in (1, -1))
    return high + low >= EDGE_CONTRAST


class Sparsity:
    """The tokens that run in one image.

    `shares` holds each scale's least share. `required` marks, per scale, tokens that must run. With
    an edit's `gate`, tokens outside it do not run, since the source decides them.
    """

    def __init__(
        self,
        quantiser: Quantiser,
        shares: Sequence[float],
        device: torch.device,
        required: Sequence[Tensor] | None = None,
        gate: Tensor | None = None,
    ) -> None:
        self.quantiser, schedule = quantiser, quantiser.schedule
        self.sizes, self.priorities = schedule.sizes[: len(shares)], {}
        gate = None if gate is None else gate.cpu()
        first = next((scale for scale, share in enumerate(shares) if share < 1), len(shares))
        for scale in range(first, len(shares)):
            grid, size = schedule.grids[scale], schedule.sizes[scale]
            inside = torch.ones(size) if gate is None else F.adaptive_max_pool2d(gate, grid)
            inside = inside.flatten() > 0
            needed = inside & (required[scale].flatten() if required else False)
            count = min(max(shares[scale] * size, MIN_TOKENS, int(needed.sum())), int(inside.sum()))
            self.sizes[scale] = min(TILES * max(1, math.ceil(count / TILES)), size)
            self.priorities[scale] = (PRIORITY * (needed.float() + inside - 1)).to(device)

    def choose(self, scale: int, accumulated: Tensor) -> Tensor | None:
        """Return a sparse scale's tokens, given the sum of the earlier ones."""
        if scale not in self.priorities:
            return None
        latent = resize(accumulated[-1:], self.quantiser.grid(scale))
        detail = latent - F.avg_pool2d(latent, 3, 1, 1, count_include_pad=False)
        energy = self.quantiser.pack(detail)[0].square().sum(-1)
        return (energy + self.priorities[scale]).topk(self.sizes[scale]).indices

    def cells(self, scale: int, chosen: Tensor) -> Tensor:
        """Return which of a scale's latent cells belong to the chosen tokens."""
        shape = (1, self.quantiser.schedule.sizes[scale], self.quantiser.patch**2)
        tokens = chosen.new_zeros(shape, dtype=torch.bool).index_fill_(1, chosen, True)
        return self.quantiser.unpack(tokens, scale)
