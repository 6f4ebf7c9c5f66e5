"""Infinity's transformer."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from ...kernels.norms import EPSILON, residual_norm
from ..host import STANDALONE, Host
from .block import Block, BlockPrompt, Reading, Residual, text_keys_values
from .schedule import Schedule
from .window import KeyValues, Window

MAX_TEXT_TOKENS = 512

# Given a block's index and the window, returns what to add to that block's self-attention.
Steering = Callable[[int, Window], Reading | None]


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


class Prompt(NamedTuple):
    """A batch of texts, prepared once for all scales."""

    start: Tensor  # (rows, 1, width)
    head: Tensor  # (rows, 2, 1, width): a scale and a shift
    blocks: list[BlockPrompt]

    def first(self, rows: int) -> "Prompt":
        """Keep only the leading rows."""
        return Prompt(self.start[:rows], self.head[:rows], [b.first(rows) for b in self.blocks])


class Constants(nn.Module):
    """The parameters that belong to no layer."""

    def __init__(self, config: InfinityConfig) -> None:
        super().__init__()
        width, pool_heads = config.width, config.pool_heads
        self.unconditional = nn.Parameter(torch.randn(config.text_rows, config.text_width))
        self.text_scale = nn.Parameter(torch.ones(config.text_width))
        self.pool_query = nn.Parameter(torch.zeros(1, pool_heads, width // pool_heads))
        self.pool_value_bias = nn.Parameter(torch.zeros(width))
        self.start = nn.Parameter(torch.zeros(1, 1, width))
        self.levels = nn.Parameter(0.2 * torch.randn(config.levels, width))


class Infinity(nn.Module):
    """Blocks multiply in `dtype`; the stream, the modulation and the head stay in float32."""

    def __init__(
        self, config: InfinityConfig, dtype: torch.dtype = torch.float32, host: Host = STANDALONE
    ) -> None:
        super().__init__()
        self.config = config
        self.dtype = dtype
        self.attention = host.attention
        width = config.width
        self.constants = Constants(config)
        self.text_in = host.linear(config.text_width, width)
        self.text_out = host.linear(width, width)
        self.pool_kv = host.linear(config.text_width, 2 * width, bias=False)
        self.pool_out = host.linear(width, width)
        self.modulation = host.linear(width, 6 * width)
        self.embed = host.linear(config.bits, width)
        self.blocks: Any = nn.ModuleList(
            Block(width, config.heads, config.hidden, host) for _ in range(config.depth)
        )
        self.head_modulation = host.linear(width, 2 * width)
        self.head = host.linear(width, 2 * config.bits)

    def unconditional(self, tokens: int) -> Tensor:
        """Return the learned text that stands for no prompt, at a prompt's length."""
        return self.constants.unconditional[:tokens]

    def read(self, texts: Sequence[Tensor], device: torch.device) -> Prompt:
        """Prepare text features, each (tokens, text width)."""
        own = self.constants
        text = pad_sequence([x.to(device, torch.float32) for x in texts], batch_first=True)
        mask = _padding_mask([len(x) for x in texts], self.dtype, device)
        text = F.rms_norm(text, text.shape[-1:], own.text_scale.to(text), EPSILON).to(self.dtype)
        context = self.text_out(F.gelu(self.text_in(text), approximate="tanh"))

        memory = text_keys_values(self.pool_kv(text), own.pool_value_bias, self.config.pool_heads)
        query = own.pool_query.to(text)[:, :, None].expand(len(text), -1, -1, -1)
        pooled = self.pool_out(self.attention(query, *memory, mask)).float()

        def modulate(layer: nn.Module, offsets: tuple[int, ...]) -> Tensor:
            parts = layer(F.silu(pooled[:, 0])).unflatten(-1, (len(offsets), 1, -1))
            return parts + pooled.new_tensor(offsets)[:, None, None]

        shared = modulate(self.modulation, (0, 0, 1, 1, 0, 0))
        blocks = [block.read(context, shared, mask) for block in self.blocks]
        return Prompt(pooled + own.start.to(pooled), modulate(self.head_modulation, (1, 0)), blocks)

    def window(
        self, schedule: Schedule, scales: range, device: torch.device, recompute: bool = False
    ) -> Window:
        """Return the window over some of a schedule's scales."""
        return Window(schedule, scales, self.config.head_size, device, recompute)

    def add_levels(self, x: Tensor, window: Window) -> Residual:
        """Start the residual stream: tell each embedded token its scale."""
        return Residual(x.float() + self.constants.levels.to(x.device)[window.levels])

    def new_memory(self, rows: int, window: Window) -> KeyValues:
        """Return room for one block's keys and values, up to the window's end."""
        shape = (rows, self.config.heads, window.tokens.stop, self.config.head_size)
        return KeyValues(*(window.rotary.new_empty(shape, dtype=self.dtype) for _ in range(2)))

    def run_alone(
        self,
        block: nn.Module,
        x: Residual,
        prompt: BlockPrompt,
        window: Window,
        reading: Reading | None = None,
    ) -> tuple[Residual, KeyValues]:
        """Run a block on a window that starts at scale 0, and so needs no cache."""

        def run(x: Residual) -> tuple[Residual, KeyValues]:
            memory = self.new_memory(len(x.stream), window)
            return block(x, prompt, window, memory, reading), memory

        return checkpoint(run, x, use_reentrant=False) if window.recompute else run(x)

    def forward(
        self,
        tokens: Tensor | None,
        prompt: Prompt,
        window: Window,
        cache: Iterable[KeyValues] | None = None,
        steering: Steering | None = None,
    ) -> Residual:
        """Run the blocks. `tokens` are the inputs of the window's scales, except scale 0."""
        rows = len(prompt.start)
        parts = [prompt.start] if window.scales.start == 0 else []
        if tokens is not None:
            parts.append(self.embed(tokens).float().expand(rows, -1, -1))
        x = self.add_levels(torch.cat(parts, dim=1), window)
        for index, memory in enumerate(cache or [None] * len(self.blocks)):
            block, text = self.blocks[index], prompt.blocks[index]
            reading = steering(index, window) if steering else None
            if memory is None:
                x, _ = self.run_alone(block, x, text, window, reading)
            else:
                x = block(x, text, window, memory, reading)
        return x

    def logits(self, x: Residual, prompt: Prompt) -> Tensor:
        """Return (rows, tokens, 2 · bits)."""
        scale, shift = prompt.head.unbind(1)
        return self.head(residual_norm(*x, scale, shift, torch.float32)[1])


def _padding_mask(lengths: list[int], dtype: torch.dtype, device: torch.device) -> Tensor | None:
    if len(set(lengths)) == 1:
        return None
    padding = torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]
    return torch.where(padding, -1e4, 0.0).to(device, dtype)[:, None, None]
