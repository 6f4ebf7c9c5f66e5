"""One Infinity block: self-attention, attention to the text, and a feed-forward layer."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.attention import split_heads
from ...kernels.norms import residual_norm
from ...kernels.rotary import attention_inputs
from ..host import Host
from .window import KeyValues, Window

# Given a block's queries and what they read from the image, returns what the block projects.
Reading = Callable[[Tensor, Tensor], Tensor]


class Residual(NamedTuple):
    """The float32 stream is `stream + gate · update`. The next norm makes the addition."""

    stream: Tensor
    update: Tensor | None = None
    gate: Tensor | None = None


class BlockPrompt(NamedTuple):
    """All that a block needs of a prompt. It is the same at every scale."""

    modulation: Tensor  # (rows, 6, 1, width): two gates, two scales, two shifts
    keys: Tensor
    values: Tensor
    mask: Tensor | None

    def first(self, rows: int) -> "BlockPrompt":
        """Keep only the leading rows."""
        mask = None if self.mask is None else self.mask[:rows]
        return BlockPrompt(self.modulation[:rows], self.keys[:rows], self.values[:rows], mask)


class BlockConstants(nn.Module):
    """A block's parameters that belong to no layer. Hosts move only those of leaf modules."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.modulation = nn.Parameter(torch.zeros(1, 1, 6, width))
        self.log_gain = nn.Parameter(torch.full((1, heads, 1, 1), math.log(8)))
        self.query_bias = nn.Parameter(torch.zeros(width))
        self.value_bias = nn.Parameter(torch.zeros(width))
        self.text_scale = nn.Parameter(torch.ones(width))
        self.text_shift = nn.Parameter(torch.zeros(width))
        self.text_value_bias = nn.Parameter(torch.zeros(width))


def text_keys_values(projected: Tensor, value_bias: Tensor, heads: int) -> KeyValues:
    """Split a projection of the text into heads; only the values have a bias."""
    keys, values = projected.chunk(2, dim=-1)
    return KeyValues(split_heads(keys, heads), split_heads(values + value_bias.to(values), heads))


class Block(nn.Module):
    """Matrix products run in the type of the keys and values that it is given."""

    def __init__(self, width: int, heads: int, hidden: int, host: Host) -> None:
        super().__init__()
        self.heads = heads
        self.attention = host.attention
        self.constants = BlockConstants(width, heads)
        self.qkv = host.linear(width, 3 * width, bias=False)
        self.out = host.linear(width, width)
        self.text_query = host.linear(width, width)
        self.text_kv = host.linear(width, 2 * width, bias=False)
        self.text_out = host.linear(width, width)
        self.expand = host.linear(width, hidden)
        self.contract = host.linear(hidden, width)

    def read(self, context: Tensor, modulation: Tensor, mask: Tensor | None) -> BlockPrompt:
        """Prepare a prompt, given its projected tokens and the modulation that all blocks share."""
        own = self.constants.modulation.to(modulation).transpose(1, 2)
        text = text_keys_values(self.text_kv(context), self.constants.text_value_bias, self.heads)
        return BlockPrompt(modulation + own, *text, mask)

    def remember(
        self, x: Residual, prompt: BlockPrompt, window: Window, memory: KeyValues
    ) -> tuple[Tensor, Tensor]:
        """Write the window's keys and values to `memory`; return the stream and the queries."""
        _, _, scale, _, shift, _ = prompt.modulation.unbind(1)
        stream, normed = residual_norm(*x, scale, shift, memory.keys.dtype)
        own, size = self.constants, memory.keys.shape[-1]
        bias = torch.stack([own.query_bias, own.value_bias]).to(stream).view(2, -1, 1, size)
        # Infinity does not divide scores by √size, as attention back ends do.
        gain = own.log_gain.to(stream).clamp_max(math.log(100)).exp() * math.sqrt(size)
        keys, values = (part[:, :, window.tokens] for part in memory)
        return stream, attention_inputs(self.qkv(normed), bias, gain, window.rotary, keys, values)

    def forward(
        self,
        x: Residual,
        prompt: BlockPrompt,
        window: Window,
        memory: KeyValues,
        reading: Reading | None = None,
    ) -> Residual:
        attention_gate, gate, _, scale, _, shift = prompt.modulation.unbind(1)
        dtype, own = memory.keys.dtype, self.constants

        stream, query = self.remember(x, prompt, window, memory)
        attended = window.attend(self.attention, query, memory)
        update = self.out(reading(query, attended) if reading else attended)

        affine = (own.text_scale.to(stream)[None, None], own.text_shift.to(stream)[None, None])
        stream, normed = residual_norm(stream, update, attention_gate, *affine, dtype)
        query = split_heads(self.text_query(normed), self.heads)
        keys, values = (x.expand(len(query), -1, -1, -1) for x in (prompt.keys, prompt.values))
        update = self.text_out(self.attention(query, keys, values, prompt.mask))

        stream, normed = residual_norm(stream, update, None, scale, shift, dtype)
        update = self.contract(F.gelu(self.expand(normed), approximate="tanh"))
        return Residual(stream, update, gate)
