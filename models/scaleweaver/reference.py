"""Reference Attention: image queries read a condition's keys and values (equation 5)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...kernels.attention import Attention
from ..infinity.block import AttentionHook
from ..infinity.scale_range import BlockCausal, KVCache, Pattern, ScaleRange


class Readers(NamedTuple):
    """The queries of a pass that read a condition: all of them, or only some `rows`.

    `tokens` are their places in the condition's cache, and `gate` their strengths, (count, 1).
    """

    attend: Pattern
    tokens: slice | Tensor
    gate: Tensor | None = None
    rows: Tensor | None = None


class Gates:
    """A condition's strength at each token, from one (tokens, 1) tensor per scale on the CPU."""

    def __init__(self, scales: Sequence[Tensor], device: torch.device, dtype: torch.dtype) -> None:
        self.open = [bool(gate.any()) for gate in scales]
        self.values = torch.cat(list(scales)).to(device, dtype)
        self.rows = {
            scale: gate.nonzero()[:, 0].to(device)
            for scale, gate in enumerate(scales)
            if self.open[scale] and not gate.all()
        }
        self.last: tuple[ScaleRange, Readers] | None = None

    def readers(self, span: ScaleRange) -> Readers:
        """Return a pass's readers. Of one whole scale, they are those with an open gate."""
        if not self.last or self.last[0] is not span:
            attend, tokens, rows = span.attend_condition, span.condition_tokens, None
            if isinstance(tokens, slice) and len(span.scales) == 1 and span.scales[0] in self.rows:
                rows = self.rows[span.scales[0]]
                attend, tokens = BlockCausal([len(rows)], [tokens.stop]), rows + tokens.start
            self.last = span, Readers(attend, tokens, self.values[tokens], rows)
        return self.last[1]


@dataclass(frozen=True)
class Reference:
    """One condition's keys and values, with the adapter's zero projections.

    `kv_caches` splits the batch into consecutive parts: each is its size, and its cache per block.
    Without `gates` the strength is 1. If `aligned`, the value at each token's own position is added
    to what the token reads, so that nothing has to learn where to look.
    """

    zero: Sequence[nn.Module] | nn.ModuleList
    kv_caches: Sequence[tuple[int, Sequence[KVCache]]]
    gates: Gates | None = None
    aligned: bool = False

    def is_active(self, block: int, span: ScaleRange) -> bool:
        """Tell whether it adds anything to this block, at these scales."""
        return block < len(self.zero) and (
            self.gates is None or any(self.gates.open[scale] for scale in span.scales)
        )

    def add(
        self, attention: Attention, query: Tensor, attended: Tensor, block: int, span: ScaleRange
    ) -> Tensor:
        """Return `attended + W_zero · Attn(Q_x, K_c, V_c)`, gated. The batch may have shrunk."""
        everyone = Readers(span.attend_condition, span.condition_tokens)
        attend, tokens, gate, rows = self.gates.readers(span) if self.gates else everyone
        query = query if rows is None else query.index_select(2, rows)
        parts, start = [], 0
        for size, kv in self.kv_caches:
            if start < len(query):
                read = attend(attention, query[start : start + size], kv[block])
                if self.aligned:
                    own = _own_values(kv[block], tokens).to(read.device)
                    read = (read.unflatten(2, own.shape[2:]) + own).flatten(2)
                parts.append(read)
            start += size
        added = self.zero[block](parts[0] if len(parts) == 1 else torch.cat(parts))
        if gate is None:
            return attended + added
        if rows is None:
            return attended.addcmul_(added, gate)
        return attended.index_add_(1, rows, added.mul_(gate))


def _own_values(kv: KVCache, tokens: slice | Tensor) -> Tensor:
    """Return some tokens' values, (batch, tokens, heads, size). The cache may be offloaded."""
    return kv[1].transpose(1, 2)[:, tokens if isinstance(tokens, slice) else tokens.to(kv.device)]


@dataclass(frozen=True)
class ReferenceAttention:
    """The hooks that add every reference to the blocks' self-attention."""

    attention: Attention
    references: Sequence[Reference]

    def __call__(self, block: int, span: ScaleRange) -> AttentionHook | None:
        active = [reference for reference in self.references if reference.is_active(block, span)]

        def hook(query: Tensor, attended: Tensor) -> Tensor:
            for reference in active:
                attended = reference.add(self.attention, query, attended, block, span)
            return attended

        return hook if active else None
