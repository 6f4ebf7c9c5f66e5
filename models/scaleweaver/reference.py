"""Reference Attention: image queries read a condition's keys and values (equation 5)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...kernels.attention import Attention
from ..infinity.block import Reading
from ..infinity.window import KeyValues, Window


@dataclass(frozen=True)
class Reference:
    """One condition, as the image stream sees it.

    `memories` holds, for each run of `rows` consecutive rows, every block's keys and values.
    `gates` holds each scale's strength per token, (tokens, 1), or None where it is zero throughout;
    without gates the strength is 1.
    """

    zero: Sequence[nn.Module] | nn.ModuleList
    memories: Sequence[tuple[int, Sequence[KeyValues]]]
    gates: Sequence[Tensor | None] | None = None

    def acts(self, block: int, window: Window) -> bool:
        """Tell whether it adds anything to this block, at these scales."""
        return block < len(self.zero) and (
            self.gates is None or any(self.gates[scale] is not None for scale in window.scales)
        )

    def read(self, attention: Attention, query: Tensor, block: int, window: Window) -> Tensor:
        """Return `W_zero · Attn(Q_x, K_c, V_c)`, gated. The query may have lost its last rows."""
        parts, start = [], 0
        for rows, memory in self.memories:
            if start < len(query):
                parts.append(window.attend(attention, query[start : start + rows], memory[block]))
            start += rows
        added = self.zero[block](parts[0] if len(parts) == 1 else torch.cat(parts))
        if self.gates is None:
            return added
        (scale,) = window.scales
        return added.mul_(self.gates[scale])


@dataclass(frozen=True)
class ReferenceAttention:
    """Steers the transformer with the sum of its references."""

    attention: Attention
    references: Sequence[Reference]

    def __call__(self, block: int, window: Window) -> Reading | None:
        acting = [reference for reference in self.references if reference.acts(block, window)]

        def reading(query: Tensor, attended: Tensor) -> Tensor:
            for reference in acting:
                attended = attended + reference.read(self.attention, query, block, window)
            return attended

        return reading if acting else None
