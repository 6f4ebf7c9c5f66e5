"""The KV cache that sampling keeps between scales, and the memory that sampling needs."""

from collections.abc import Iterator, Sequence

import torch

from ..models.infinity.scale_range import KVCache, ScaleRange
from ..models.infinity.schedule import Schedule
from ..models.infinity.sparse_range import LOCAL_KEYS, TILES
from ..models.infinity.transformer import Infinity
from .guidance import Branch

# How many float32 copies of the stream a block holds at its peak, without fused kernels.
LIVE_STREAMS = 5
# Local attention copies a cache this many times, with room for the coarse scales.
MOST_GATHERED = TILES * LOCAL_KEYS + 1


class SamplingKVCache:
    """Every block's keys and values, for scales that run `sizes` tokens each.

    Nothing reads the last scale's keys once their block has run, so they get no room of their own.
    Blocks lie end to end, last first, and each writes its last scale over the block before it.
    An `offloaded` cache lives on the CPU, and moves to the device one block at a time.
    """

    def __init__(
        self,
        transformer: Infinity,
        sizes: Sequence[int],
        batch: int,
        device: torch.device,
        offloaded: bool = False,
    ) -> None:
        self.transformer, self.scales, self.offloaded = transformer, len(sizes), offloaded
        config, kept, total = transformer.config, sum(sizes[:-1]), sum(sizes)
        shape = (2, batch, config.heads, (config.depth - 1) * kept + total, config.head_size)
        store = torch.empty(shape, dtype=transformer.dtype, device="cpu" if offloaded else device)
        starts = (block * kept for block in reversed(range(config.depth)))
        self.stored = [store[:, :, :, start : start + total] for start in starts]

    def blocks(self, batch: int, span: ScaleRange) -> Iterator[KVCache]:
        """Yield each block's KV cache, for the leading entries of the batch."""
        earlier = slice(span.tokens.start)
        for stored in self.stored:
            if not self.offloaded:
                yield stored[:, :batch]
                continue
            on_device = self.transformer.new_kv(batch, span)
            on_device[:, :, :, earlier] = stored[:, :batch, :, earlier]
            yield on_device
            if span.scales.stop < self.scales:
                stored[:, :batch, :, span.tokens] = on_device[:, :, :, span.tokens]


def working_bytes(
    transformer: Infinity,
    schedule: Schedule,
    sizes: Sequence[int],
    branches: Sequence[Branch],
    condition_blocks: int,
    offloaded: bool,
) -> int:
    """Return the device memory that sampling needs beside the weights, at most."""
    config, item, batch = transformer.config, transformer.dtype.itemsize, len(branches)
    kept, total, whole = sum(sizes[:-1]), sum(sizes), schedule.starts[len(sizes)]
    stored = batch * config.depth * max(len(branch.text) for branch in branches)
    if offloaded:
        stored += 2 * batch * total + 2 * min(condition_blocks, 1) * whole
    else:
        stored += batch * ((config.depth - 1) * kept + total) + condition_blocks * whole
    if total < whole:  # Each tile of local attention gathers its own keys.
        stored += round(batch * MOST_GATHERED * (whole if condition_blocks else total))
    # The condition stream runs all scales at once.
    live = max(batch * max(sizes), whole if condition_blocks else 0)
    per_token = config.width * (4 * LIVE_STREAMS + 4 * item) + 2 * config.hidden * item
    return 2 * stored * config.width * item + live * per_token
