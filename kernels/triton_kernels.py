"""Triton forms of the functions marked `@Fused`. Each has its definition's name and arguments."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .norms import EPSILON

# Values that one program of a GroupNorm holds at a time, and the most programs that sum a picture.
TILE = 8192
MAX_PARTS = 1024


@triton.jit
def residual_norm_kernel(
    stream, update, gate, scale, shift, summed, normed,
    tokens, gate_step, scale_step, shift_step,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, EPS: tl.constexpr,
):  # fmt: skip
    """One program per token."""
    token = tl.program_id(0).to(tl.int64)
    row, channel = token // tokens, tl.arange(0, BLOCK)
    inside, at = channel < WIDTH, token * WIDTH + channel
    x = tl.load(stream + at, inside, 0.0)
    if update is not None:
        added = tl.load(update + at, inside, 0.0).to(tl.float32)
        if gate is not None:
            added *= tl.load(gate + row * gate_step + channel, inside, 0.0)
        x += added
        tl.store(summed + at, x, inside)
    centred = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    y = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + EPS)
    y *= tl.load(scale + row * scale_step + channel, inside, 0.0)
    y += tl.load(shift + row * shift_step + channel, inside, 0.0)
    tl.store(normed + at, y, inside)


def residual_norm(
    stream: Tensor,
    update: Tensor | None,
    gate: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """See `norms.residual_norm`."""
    stream = stream.contiguous()
    rows, tokens, width = stream.shape
    summed = stream if update is None else torch.empty_like(stream)
    normed = torch.empty_like(stream, dtype=dtype)
    steps = [0 if x is None or len(x) == 1 else x.stride(0) for x in (gate, scale, shift)]
    update = None if update is None else update.contiguous()
    with torch.cuda.device_of(stream):
        residual_norm_kernel[rows * tokens,](
            stream, update, gate, scale, shift, summed, normed, tokens, *steps,
            width, triton.next_power_of_2(width), EPSILON,
        )  # fmt: skip
    return summed, normed


@triton.jit
def _rotated(x, cos, sin, length, HEADS: tl.constexpr, SIZE: tl.constexpr):
    x *= (length / tl.maximum(tl.sqrt(tl.sum(x * x, 1)), 1e-12))[:, None]
    first, second = tl.split(tl.reshape(x, (HEADS, SIZE // 2, 2)))
    turned = tl.join(first * cos - second * sin, first * sin + second * cos)
    return tl.reshape(turned, (HEADS, SIZE))


@triton.jit
def attention_inputs_kernel(
    qkv, bias, gain, table, queries, keys, values,
    tokens, row_step, head_step,
    HEADS: tl.constexpr, SIZE: tl.constexpr, HEAD_BLOCK: tl.constexpr, SIZE_BLOCK: tl.constexpr,
):  # fmt: skip
    """One program per token, for all of its heads."""
    index = tl.program_id(0).to(tl.int64)
    row, token = index // tokens, index % tokens
    head, channel = tl.arange(0, HEAD_BLOCK), tl.arange(0, SIZE_BLOCK)[None, :]
    inside = (head[:, None] < HEADS) & (channel < SIZE)
    at, width = head[:, None] * SIZE + channel, HEADS * SIZE
    turns = tl.load(table + token * SIZE + channel, channel < SIZE, 0.0)
    cos, sin = tl.split(tl.reshape(turns, (1, SIZE_BLOCK // 2, 2)))
    source = qkv + index * 3 * width + at
    cached = row * row_step + head[:, None].to(tl.int64) * head_step + token * SIZE + channel

    query = tl.load(source, inside, 0.0).to(tl.float32) + tl.load(bias + at, inside, 0.0)
    query = _rotated(
        query, cos, sin, tl.load(gain + head, head < HEADS, 0.0), HEAD_BLOCK, SIZE_BLOCK
    )
    tl.store(queries + index * width + at, query, inside)
    key = tl.load(source + width, inside, 0.0).to(tl.float32)
    tl.store(keys + cached, _rotated(key, cos, sin, 1.0, HEAD_BLOCK, SIZE_BLOCK), inside)
    value = tl.load(source + 2 * width, inside, 0.0).to(tl.float32)
    tl.store(values + cached, value + tl.load(bias + width + at, inside, 0.0), inside)


def attention_inputs(
    qkv: Tensor, bias: Tensor, gain: Tensor, table: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """See `rotary.attention_inputs`. Keys and values share a layout, dense within each head."""
    rows, heads, tokens, size = keys.shape
    queries = qkv.new_empty(rows, tokens, heads, size)
    inputs = (x.contiguous() for x in (qkv, bias, gain, table))
    with torch.cuda.device_of(qkv):
        attention_inputs_kernel[rows * tokens,](
            *inputs, queries, keys, values, tokens, keys.stride(0), keys.stride(1),
            heads, size, triton.next_power_of_2(heads), triton.next_power_of_2(size),
        )  # fmt: skip
    return queries.transpose(1, 2)


@triton.jit
def channel_moments_kernel(
    x, moments, pixels, tiles, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, PIXELS: tl.constexpr
):
    """Sum each channel's offsets from the first pixel, and their squares, over some tiles."""
    part, picture = tl.program_id(0), tl.program_id(1).to(tl.int64)
    channel = tl.arange(0, BLOCK)
    x += picture * pixels * CHANNELS
    origin = tl.load(x + channel, channel < CHANNELS, 0.0).to(tl.float32)
    first, second = tl.zeros((PIXELS, BLOCK), tl.float32), tl.zeros((PIXELS, BLOCK), tl.float32)
    for tile in range(tiles):
        pixel = (part.to(tl.int64) * tiles + tile) * PIXELS + tl.arange(0, PIXELS)[:, None]
        inside = (pixel < pixels) & (channel < CHANNELS)
        value = tl.load(x + pixel * CHANNELS + channel, inside, 0.0).to(tl.float32)
        offset = tl.where(inside, value - origin, 0.0)
        first += offset
        second += offset * offset
    at = (picture * tl.num_programs(0) + part) * 2 * CHANNELS + channel
    tl.store(moments + at, tl.sum(first, 0), channel < CHANNELS)
    tl.store(moments + at + CHANNELS, tl.sum(second, 0), channel < CHANNELS)


@triton.jit
def affine_silu_kernel(
    x, scale, shift, out, pixels, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, PIXELS: tl.constexpr
):
    """One program per tile of pixels."""
    picture, channel = tl.program_id(1).to(tl.int64), tl.arange(0, BLOCK)
    pixel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None]
    inside, at = (
        (pixel < pixels) & (channel < CHANNELS),
        (picture * pixels + pixel) * CHANNELS + channel,
    )
    own = picture * CHANNELS + channel
    y = tl.load(x + at, inside, 0.0).to(tl.float32) * tl.load(scale + own, channel < CHANNELS, 0.0)
    y += tl.load(shift + own, channel < CHANNELS, 0.0)
    tl.store(out + at, y * tl.sigmoid(y), inside)


def group_norm_silu(x: Tensor, weight: Tensor, bias: Tensor, groups: int) -> Tensor:
    """See `norms.group_norm_silu`. It reads x twice, channels last, and writes once."""
    x = x.contiguous(memory_format=torch.channels_last)
    pictures, channels, pixels = len(x), x.shape[1], x.shape[2] * x.shape[3]
    block = triton.next_power_of_2(channels)
    sizes = (channels, block, max(1, TILE // block))
    tiles = triton.cdiv(pixels, sizes[2])
    parts = min(tiles, MAX_PARTS)
    moments = x.new_empty(pictures, parts, 2, channels, dtype=torch.float32)
    out = torch.empty_like(x)
    with torch.cuda.device_of(x):
        channel_moments_kernel[parts, pictures](
            x, moments, pixels, triton.cdiv(tiles, parts), *sizes
        )
        offset, square = (moments.sum(1) / pixels).view(pictures, 2, groups, -1).unbind(1)
        means = offset + x[:, :, 0, 0].reshape(offset.shape)
        between, mean = torch.var_mean(means, -1, correction=0, keepdim=True)
        within = (square - offset.square()).mean(-1, keepdim=True)
        scale = weight.view(groups, -1) * (within + between + EPSILON).rsqrt()
        shift = bias.view(groups, -1) - mean * scale
        affine_silu_kernel[tiles, pictures](x, scale, shift, out, pixels, *sizes)
    return out
