"""Infinity's transformer, which predicts the bits of one scale from the scales before it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from ...kernels.norms import EPSILON, residual_norm
from ..ops import TORCH_OPS, Ops
from .block import (
    AttentionHook,
    Block,
    BlockText,
    CrossAttention,
    Residual,
    biases_and_gains,
    parameters,
)
from .scale_range import KVCache, ScaleRange
from .schedule import Schedule

MAX_TEXT_TOKENS = 512

# Given a block's index and the scales that are running, returns that block's hook, if it has one.
BlockHooks = Callable[[int, ScaleRange], AttentionHook | None]


@dataclass(frozen=True)
class InfinityConfig:
    """A transformer's shape. `bits` counts the bits of one token."""

    depth: int
    width: int
    heads: int
    hidden: int
    bits: int
    text_width: int
    pool_heads: int
    text_rows: int = MAX_TEXT_TOKENS
    levels: int = 15

    @property
    def head_size(self) -> int:
        """Channels per attention head."""
        return self.width // self.heads


class PreparedText(NamedTuple):
    """All that the transformer needs of a batch of prompts, computed once for all scales."""

    start: Tensor  # (batch, 1, width): the first scale's only token
    head: Tensor  # (batch, 2, 1, width): the head's scale and shift
    blocks: list[BlockText]

    def first(self, batch: int) -> "PreparedText":
        """Keep only the leading entries of the batch."""
        blocks = [block.first(batch) for block in self.blocks]
        return PreparedText(self.start[:batch], self.head[:batch], blocks)


class Infinity(nn.Module):
    """The transformer. Blocks multiply in `dtype`; the stream, modulation and head are float32."""

    def __init__(
        self, config: InfinityConfig, dtype: torch.dtype = torch.float32, ops: Ops = TORCH_OPS
    ) -> None:
        super().__init__()
        self.config, self.dtype, self.attention = config, dtype, ops.attention
        self.prefetch = ops.prefetch
        width, text_width = config.width, config.text_width
        self.params = parameters(
            cfg_uncond=torch.randn(config.text_rows, text_width), pos_start=torch.zeros(1, 1, width)
        )
        self.lvl_embed = parameters(weight=0.2 * torch.randn(config.levels, width))
        self.text_norm = parameters(weight=torch.ones(text_width))
        self.text_proj_for_ca = nn.Sequential(
            ops.linear(text_width, width), nn.GELU("tanh"), ops.linear(width, width)
        )
        pool = CrossAttention(width, text_width, config.pool_heads, ops, pools=True)
        self.text_proj_for_sos: Any = nn.ModuleDict({"ca": pool})
        self.shared_ada_lin = nn.Sequential(nn.SiLU(), ops.linear(width, 6 * width))
        self.word_embed = ops.linear(config.bits, width)
        self.blocks: Any = nn.ModuleList(
            Block(width, config.heads, config.hidden, ops) for _ in range(config.depth)
        )
        ada_lin = nn.Sequential(nn.SiLU(), ops.linear(width, 2 * width))
        self.head_nm: Any = nn.ModuleDict({"ada_lin": ada_lin})
        self.head = ops.linear(width, 2 * config.bits)

    def unconditional(self, tokens: int) -> Tensor:
        """Return the learned text that stands for no prompt, at a prompt's length."""
        return self.params.cfg_uncond[:tokens]

    def prepare_text(self, texts: Sequence[Tensor], device: torch.device) -> PreparedText:
        """Project T5 features, each (tokens, text width), for every block."""
        text = pad_sequence([x.to(device, torch.float32) for x in texts], batch_first=True)
        mask = _padding_mask([len(x) for x in texts], self.dtype, device)
        text = F.rms_norm(text, text.shape[-1:], self.text_norm.weight.to(text), EPSILON)
        context = self.text_proj_for_ca(text.to(self.dtype))
        pooled = self.text_proj_for_sos.ca.pool(text.to(self.dtype), mask).float()

        def modulation(layer: nn.Module, offsets: tuple[int, ...]) -> Tensor:
            parts = layer(pooled[:, 0]).unflatten(-1, (len(offsets), 1, -1))
            return parts + pooled.new_tensor(offsets)[:, None, None]

        shared = modulation(self.shared_ada_lin, (0, 0, 1, 1, 0, 0))
        constants = biases_and_gains([block.sa for block in self.blocks], pooled)
        return PreparedText(
            pooled + self.params.pos_start.to(pooled),
            modulation(self.head_nm.ada_lin, (1, 0)),
            [
                block.prepare_text(context, shared, mask, own)
                for block, own in zip(self.blocks, constants, strict=True)
            ],
        )

    def forward(
        self,
        tokens: Tensor | None,
        text: PreparedText,
        span: ScaleRange,
        cache: Iterable[KVCache] | None = None,
        hooks: BlockHooks | None = None,
        paired: bool = False,
    ) -> Residual:
        """Run the blocks on some scales. `tokens` are their inputs; scale 0's is the text's.

        In a `paired` batch, which needs a cache, each odd entry attends with the queries and keys
        of the entry before it.
        """
        parts = [text.start] if span.scales.start == 0 else []
        if tokens is not None:
            parts.append(self.word_embed(tokens).float().expand(len(text.start), -1, -1))
        x = self.add_levels(torch.cat(parts, dim=1), span)
        steps = [
            (block, own, hooks(index, span) if hooks else None)
            for index, (block, own) in enumerate(zip(self.blocks, text.blocks, strict=True))
        ]
        if cache is None:
            for block, own, hook in steps:
                x, _ = self.run_block(block, x, own, span, hook)
            return x
        fetched = self.prefetch([block.layers() for block in self.blocks], x.stream.device)
        for (block, own, hook), kv, _ in zip(steps, cache, fetched, strict=True):
            x = block(x, own, span, kv, hook, paired)
        return x

    def logits(self, x: Residual, text: PreparedText) -> Tensor:
        """Return two logits per bit, (batch, tokens, 2 · bits)."""
        scale, shift = text.head.unbind(1)
        return self.head(residual_norm(*x, scale, shift, torch.float32)[1])

    def add_levels(self, x: Tensor, span: ScaleRange) -> Residual:
        """Start the residual stream, by adding its scale's embedding to each token."""
        return Residual(x.float() + self.lvl_embed.weight.to(x.device)[span.levels])

    def run_block(
        self,
        block: nn.Module,
        x: Residual,
        text: BlockText,
        span: ScaleRange,
        hook: AttentionHook | None = None,
    ) -> tuple[Residual, KVCache]:
        """Run a block from scale 0 on, as training does, and return its keys and values too."""

        def run(x: Residual) -> tuple[Residual, KVCache]:
            kv = self.new_kv(len(x.stream), span)
            return block(x, text, span, kv, hook), kv

        return checkpoint(run, x, use_reentrant=False) if span.recompute else run(x)

    def span(
        self, schedule: Schedule, scales: range, device: torch.device, recompute: bool = False
    ) -> ScaleRange:
        """Return the positions of some of a schedule's scales, for this model's head size."""
        return ScaleRange(schedule, scales, self.config.head_size, device, recompute)

    def new_kv(self, batch: int, span: ScaleRange) -> KVCache:
        """Return an empty KV cache for one block, up to the end of these scales."""
        shape = (2, batch, self.config.heads, span.tokens.stop, self.config.head_size)
        return span.freqs_cis.new_empty(shape, dtype=self.dtype)


def _padding_mask(lengths: list[int], dtype: torch.dtype, device: torch.device) -> Tensor | None:
    if len(set(lengths)) == 1:
        return None
    padding = torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]
    return torch.where(padding, -1e4, 0.0).to(device, dtype)[:, None, None]
