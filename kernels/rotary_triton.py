"""The Triton kernel for `rotary`. It has its definition's name and arguments."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _rotated(x, cos, sin, length, HEADS: tl.constexpr, SIZE: tl.constexpr):
    x *= (length / tl.maximum(tl.sqrt(tl.sum(x * x, 1)), 1e-12))[:, None]
    first, second = tl.split(tl.reshape(x, (HEADS, SIZE // 2, 2)))
    turned = tl.join(first * cos - second * sin, first * sin + second * cos)
    return tl.reshape(turned, (HEADS, SIZE))


@triton.jit
def attention_inputs_kernel(
    qkv, bias, gain, freqs_cis, queries, keys, values,
    tokens, batch_stride, head_stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, HEAD_BLOCK: tl.constexpr, SIZE_BLOCK: tl.constexpr,
):  # fmt: skip
    """One program per token, for all of its heads."""
    index = tl.program_id(0).to(tl.int64)
    item, token = index // tokens, index % tokens
    head, channel = tl.arange(0, HEAD_BLOCK), tl.arange(0, SIZE_BLOCK)[None, :]
    inside = (head[:, None] < HEADS) & (channel < SIZE)
    at, width = head[:, None] * SIZE + channel, HEADS * SIZE
    turns = tl.load(freqs_cis + token * SIZE + channel, channel < SIZE, 0.0)
    cos, sin = tl.split(tl.reshape(turns, (1, SIZE_BLOCK // 2, 2)))
    source = qkv + index * 3 * width + at
    cached = item * batch_stride + head[:, None].to(tl.int64) * head_stride + token * SIZE + channel

    query = tl.load(source, inside, 0.0).to(tl.float32) + tl.load(bias + at, inside, 0.0)
    query = _rotated(query, cos, sin, 1.0, HEAD_BLOCK, SIZE_BLOCK)
    tl.store(queries + index * width + at, query, inside)
    key = tl.load(source + width, inside, 0.0).to(tl.float32)
    length = tl.load(gain + HEADS + head, head < HEADS, 0.0)
    tl.store(keys + cached, _rotated(key, cos, sin, length, HEAD_BLOCK, SIZE_BLOCK), inside)
    value = tl.load(source + 2 * width, inside, 0.0).to(tl.float32)
    tl.store(values + cached, value + tl.load(bias + 2 * width + at, inside, 0.0), inside)


def attention_inputs(
    qkv: Tensor, bias: Tensor, gain: Tensor, freqs_cis: Tensor, kv: Tensor
) -> Tensor:
    """See `rotary.attention_inputs`. `kv` is dense within each head."""
    keys, values = kv
    batch, heads, tokens, size = keys.shape
    queries = qkv.new_empty(batch, tokens, heads, size)
    inputs = (x.contiguous() for x in (qkv, bias, gain, freqs_cis))
    with torch.cuda.device_of(qkv):
        attention_inputs_kernel[batch * tokens,](
            *inputs, queries, keys, values, tokens, keys.stride(0), keys.stride(1),
            heads, size, triton.next_power_of_2(heads), triton.next_power_of_2(size),
        )  # fmt: skip
    return queries.transpose(1, 2)
