"""The keys and values that sampling keeps between scales, and the memory that sampling needs."""

from collections.abc import Iterator, Sequence

import torch

from .guidance import Branch
from .schedule import Schedule
from .transformer import Infinity
from .window import KeyValues, Window

# How many float32 copies of the stream a block holds at its peak, without fused kernels.
LIVE_STREAMS = 5


class SamplingCache:
    """Every block's keys and values for `scales` scales.

    Nothing reads the last scale's keys once their block has run, so they get no room of their own.
    Blocks lie end to end, last first, and each writes its last scale over the block before it.
    A `spilled` cache lives on the CPU, and visits the device one block at a time.
    """

    def __init__(
        self,
        transformer: Infinity,
        schedule: Schedule,
        scales: int,
        rows: int,
        device: torch.device,
        spilled: bool = False,
    ) -> None:
        self.transformer, self.scales, self.spilled = transformer, scales, spilled
        config, (kept, total) = transformer.config, schedule.starts[scales - 1 : scales + 1]
        shape = (2, rows, config.heads, (config.depth - 1) * kept + total, config.head_size)
        store = torch.empty(shape, dtype=transformer.dtype, device="cpu" if spilled else device)
        starts = (block * kept for block in reversed(range(config.depth)))
        self.stored = [store[:, :, :, start : start + total] for start in starts]

    def blocks(self, rows: int, window: Window) -> Iterator[KeyValues]:
        """Yield each block's memory, for the leading rows."""
        earlier = slice(window.tokens.start)
        for stored in self.stored:
            home = KeyValues(*stored[:, :rows])
            if not self.spilled:
                yield home
                continue
            visiting = self.transformer.new_memory(rows, window)
            for here, there in zip(visiting, home, strict=True):
                here[:, :, earlier] = there[:, :, earlier]
            yield visiting
            if window.scales.stop < self.scales:
                for here, there in zip(visiting, home, strict=True):
                    there[:, :, window.tokens] = here[:, :, window.tokens]


def working_bytes(
    transformer: Infinity,
    schedule: Schedule,
    branches: Sequence[Branch],
    condition_blocks: int,
    spilled: bool,
) -> int:
    """Return the device memory that sampling needs beside the weights, at most."""
    config, item, rows = transformer.config, transformer.dtype.itemsize, len(branches)
    scales = branches[0].scales
    kept, total = schedule.starts[scales - 1 : scales + 1]
    stored = rows * config.depth * max(len(branch.text) for branch in branches)
    if spilled:
        stored += (2 * rows + 2 * min(condition_blocks, 1)) * total
    else:
        stored += rows * ((config.depth - 1) * kept + total) + condition_blocks * total
    # The condition stream runs all scales at once.
    live = max(rows * (total - kept), total if condition_blocks else 0)
    per_token = config.width * (4 * LIVE_STREAMS + 4 * item) + 2 * config.hidden * item
    return 2 * stored * config.width * item + live * per_token
