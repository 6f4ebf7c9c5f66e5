"""One Infinity block: self-attention, cross-attention to the text, and a feed-forward network.

Attributes have the checkpoint's names. Parameters that belong to no layer sit in a `params`
dictionary, because ComfyUI moves only the parameters of leaf modules.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.attention import split_heads
from ...kernels.linear import linear_gelu
from ...kernels.norms import residual_norm
from ...kernels.rotary import attention_inputs
from ..int8 import Int8Linear
from ..ops import Ops
from .scale_range import KVCache, ScaleRange

# Given self-attention's queries and its output, returns what goes into the output projection.
AttentionHook = Callable[[Tensor, Tensor], Tensor]


class Residual(NamedTuple):
    """The float32 residual stream, `stream + gate · update`. The next norm makes the addition."""

    stream: Tensor
    update: Tensor | None = None
    gate: Tensor | None = None


class BlockText(NamedTuple):
    """A block's modulation, cross-attention inputs and constants: all that no scale changes."""

    modulation: tuple[Tensor, ...]  # Each (batch, 1, width): two gates, two scales, two shifts.
    keys: Tensor
    values: Tensor
    mask: Tensor | None
    bias_and_gain: tuple[Tensor, Tensor]
    ca_norm: tuple[Tensor, Tensor]

    def first(self, batch: int) -> "BlockText":
        """Keep only the leading entries of the batch."""
        return self._replace(
            modulation=tuple(x[:batch] for x in self.modulation),
            keys=self.keys[:batch],
            values=self.values[:batch],
            mask=None if self.mask is None else self.mask[:batch],
        )


def parameters(**tensors: Tensor) -> Any:
    """Return a leaf module that holds these parameters."""
    return nn.ParameterDict(tensors)


class SelfAttention(nn.Module):
    """Attention over the scales so far, by cosine similarity times a learned gain, with 2D RoPE."""

    def __init__(self, width: int, heads: int, ops: Ops) -> None:
        super().__init__()
        self.attention = ops.attention
        self.params = parameters(
            scale_mul_1H11=torch.full((1, heads, 1, 1), math.log(8)),
            q_bias=torch.zeros(width),
            v_bias=torch.zeros(width),
        )
        self.mat_qkv = ops.linear(width, 3 * width, bias=False)
        self.proj = ops.linear(width, width)

    def write_kv(self, x: Tensor, text: BlockText, span: ScaleRange, kv: KVCache) -> Tensor:
        """Write these scales' keys and values into the cache, and return their queries."""
        own = kv[:, :, :, span.tokens]
        return attention_inputs(self.mat_qkv(x), *text.bias_and_gain, span.freqs_cis, own)

    def forward(
        self,
        x: Tensor,
        text: BlockText,
        span: ScaleRange,
        kv: KVCache,
        hook: AttentionHook | None,
        paired: bool,
    ) -> Tensor:
        query = self.write_kv(x, text, span, kv)
        if paired:
            for shared in (query, kv[0, :, :, span.tokens]):
                shared[1::2] = shared[::2]
        attended = span.attend(self.attention, query, kv)
        return self.proj(hook(query, attended) if hook else attended)


def biases_and_gains(layers: Sequence[SelfAttention], like: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return those arguments of `attention_inputs` for each layer, in one pass over them all."""
    log_gain, query, value = (
        torch.stack([layer.params[name].to(like) for layer in layers])
        for name in ("scale_mul_1H11", "q_bias", "v_bias")
    )
    bias = torch.stack([query, torch.zeros_like(query), value], 1)
    bias = bias.view(len(layers), 3, 1, log_gain.shape[2], 1, -1)
    # Infinity does not divide scores by √size, as attention back ends do.
    gain = log_gain.clamp_max(math.log(100)).exp() * math.sqrt(bias.shape[-1])
    one = torch.ones_like(gain)
    return list(zip(bias, torch.stack([one, gain, one], 1), strict=True))


class CrossAttention(nn.Module):
    """Attention to the text. Without a `mat_q` layer, its one query is learned and pools it."""

    def __init__(self, width: int, text_width: int, heads: int, ops: Ops, pools: bool) -> None:
        super().__init__()
        self.heads, self.attention = heads, ops.attention
        self.params = parameters(v_bias=torch.zeros(width))
        if pools:
            self.params["mat_q"] = torch.zeros(1, heads, width // heads)
        else:
            self.mat_q = ops.linear(width, width)
        self.mat_kv = ops.linear(text_width, 2 * width, bias=False)
        self.proj = ops.linear(width, width)

    def project_text(self, text: Tensor) -> tuple[Tensor, Tensor]:
        """Return the text's keys and values."""
        keys, values = self.mat_kv(text).chunk(2, dim=-1)
        values = values + self.params.v_bias.to(values)
        return split_heads(keys, self.heads), split_heads(values, self.heads)

    def pool(self, text: Tensor, mask: Tensor | None) -> Tensor:
        """Return one vector per text, (batch, 1, width)."""
        query = self.params.mat_q.to(text)[:, :, None].expand(len(text), -1, -1, -1)
        return self.proj(self.attention(query, *self.project_text(text), mask))

    def forward(self, x: Tensor, text: BlockText) -> Tensor:
        keys, values = (part.expand(len(x), -1, -1, -1) for part in (text.keys, text.values))
        query = split_heads(self.mat_q(x), self.heads)
        return self.proj(self.attention(query, keys, values, text.mask))


class FeedForward(nn.Module):
    """The block's MLP."""

    def __init__(self, width: int, hidden: int, ops: Ops) -> None:
        super().__init__()
        self.fetch = ops.fetch
        self.fc1 = ops.linear(width, hidden)
        self.fc2 = ops.linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.fc2, Int8Linear):
            return self.fc2(self.fc1(x), "gelu_tanh")
        if not isinstance(self.fc1, nn.Linear):  # LoRA has wrapped it.
            return self.fc2(F.gelu(self.fc1(x), approximate="tanh"))
        with self.fetch(self.fc1, x) as (weight, bias):
            hidden = linear_gelu(x, weight, bias)
        return self.fc2(hidden)


class Block(nn.Module):
    """A transformer block with adaptive LayerNorm. It multiplies in its KV cache's dtype."""

    def __init__(self, width: int, heads: int, hidden: int, ops: Ops) -> None:
        super().__init__()
        self.params = parameters(ada_gss=torch.zeros(1, 1, 6, width))
        self.sa = SelfAttention(width, heads, ops)
        self.ca_norm = parameters(weight=torch.ones(width), bias=torch.zeros(width))
        self.ca = CrossAttention(width, width, heads, ops, pools=False)
        self.ffn = FeedForward(width, hidden, ops)

    def prepare_text(
        self,
        context: Tensor,
        modulation: Tensor,
        mask: Tensor | None,
        bias_and_gain: tuple[Tensor, Tensor],
    ) -> BlockText:
        """Prepare a prompt, given its projected tokens and the modulation that all blocks share."""
        modulation = modulation + self.params.ada_gss.to(modulation).transpose(1, 2)
        keys, values = self.ca.project_text(context)
        weight, bias = (self.ca_norm[x].to(modulation)[None, None] for x in ("weight", "bias"))
        return BlockText(modulation.unbind(1), keys, values, mask, bias_and_gain, (weight, bias))

    def layers(self) -> list[nn.Module]:
        """Return the layers that run on every scale."""
        return [self.sa, self.ca.mat_q, self.ca.proj, self.ffn]

    def write_kv(self, x: Residual, text: BlockText, span: ScaleRange, kv: KVCache) -> None:
        """Run the block only as far as its keys and values."""
        _, _, scale, _, shift, _ = text.modulation
        self.sa.write_kv(residual_norm(*x, scale, shift, kv.dtype)[1], text, span, kv)

    def forward(
        self,
        x: Residual,
        text: BlockText,
        span: ScaleRange,
        kv: KVCache,
        hook: AttentionHook | None = None,
        paired: bool = False,
    ) -> Residual:
        gate1, gate2, scale1, scale2, shift1, shift2 = text.modulation
        dtype = kv.dtype

        stream, normed = residual_norm(*x, scale1, shift1, dtype)
        update = self.sa(normed, text, span, kv, hook, paired)
        stream, normed = residual_norm(stream, update, gate1, *text.ca_norm, dtype)
        update = self.ca(normed, text)
        stream, normed = residual_norm(stream, update, None, scale2, shift2, dtype)
        return Residual(stream, self.ffn(normed), gate2)
