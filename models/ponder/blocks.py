"""FLUX-shaped blocks: double stream, single stream, and the paper's Image Stream Block.

Streams are float32. Matrix products run in the type of the vector that modulates them.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.norms import EPSILON, residual_norm
from ...kernels.rotary import rotary_table, rotate
from ..host import Host


class BlockShape(NamedTuple):
    """A block's width, the size of one head, and the width inside its MLP."""

    width: int
    head_size: int
    hidden: int


def slot_table(text_tokens: int, grid: tuple[int, int], head_size: int) -> Tensor:
    """Return the rotary table of the text's slots, all at the origin, then of the grid's."""
    cells = torch.cartesian_prod(torch.arange(1), *map(torch.arange, grid))
    pairs = (head_size // 16, 7 * head_size // 32, 7 * head_size // 32)
    return rotary_table(F.pad(cells, (0, 0, text_tokens, 0)), pairs)


def _modulation(layer: nn.Module, vector: Tensor, parts: int) -> tuple[Tensor, ...]:
    return layer(F.silu(vector)).float()[:, None].chunk(parts, dim=-1)


class HeadNorms(nn.Module):
    """Splits a fused projection into heads, and normalises its queries and keys."""

    def __init__(self, head_size: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.ones(head_size))
        self.key = nn.Parameter(torch.ones(head_size))

    def forward(self, qkv: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = qkv.unflatten(-1, (3, -1, len(self.key))).permute(2, 0, 3, 1, 4)

        def prepare(x: Tensor, scale: Tensor) -> Tensor:
            normed = F.rms_norm(x.float(), scale.shape, scale.to(table), EPSILON)
            return rotate(normed, table).to(qkv.dtype)

        return prepare(query, self.query), prepare(key, self.key), value


class Stream(nn.Module):
    """One side of a double block. A side that is not `updated` only offers keys and values."""

    def __init__(self, shape: BlockShape, host: Host, bias: bool, updated: bool = True) -> None:
        super().__init__()
        width = shape.width
        self.parts = 6 if updated else 2
        self.modulation = host.linear(width, self.parts * width)
        self.qkv = host.linear(width, 3 * width, bias=bias)
        self.norms = HeadNorms(shape.head_size)
        if updated:
            self.out = host.linear(width, width)
            self.expand = host.linear(width, shape.hidden)
            self.contract = host.linear(shape.hidden, width)

    def open(self, x: Tensor, vector: Tensor, table: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Return its queries, keys and values, and the modulation that `close` needs."""
        shift, scale, *later = _modulation(self.modulation, vector, self.parts)
        _, normed = residual_norm(x, None, None, 1 + scale, shift, vector.dtype)
        return list(self.norms(self.qkv(normed), table)), later

    def close(self, x: Tensor, attended: Tensor, modulation: list[Tensor]) -> Tensor:
        """Add what attention found, then the MLP."""
        attention_gate, shift, scale, gate = modulation
        update = self.out(attended)
        x, normed = residual_norm(x, update, attention_gate, 1 + scale, shift, update.dtype)
        return torch.addcmul(
            x, gate, self.contract(F.gelu(self.expand(normed), approximate="tanh"))
        )


class DoubleBlock(nn.Module):
    """Image and text attend together. With `image_only` it is an Image Stream Block."""

    def __init__(self, shape: BlockShape, host: Host, image_only: bool = False) -> None:
        super().__init__()
        self.attention = host.attention
        self.image_only = image_only
        self.image = Stream(shape, host, bias=not image_only)
        self.text = Stream(shape, host, bias=not image_only, updated=not image_only)

    def forward(
        self, image: Tensor, text: Tensor, vector: Tensor, table: Tensor
    ) -> tuple[Tensor, Tensor]:
        count = text.shape[1]
        text_qkv, text_modulation = self.text.open(text, vector, table[:count])
        image_qkv, image_modulation = self.image.open(image, vector, table[count:])
        query, key, value = (torch.cat(pair, 2) for pair in zip(text_qkv, image_qkv, strict=True))
        attended = self.attention(image_qkv[0] if self.image_only else query, key, value)
        if not self.image_only:
            text = self.text.close(text, attended[:, :count], text_modulation)
        return self.image.close(image, attended[:, -image.shape[1] :], image_modulation), text


class SingleBlock(nn.Module):
    """Attention and an MLP side by side, on one sequence."""

    def __init__(self, shape: BlockShape, host: Host) -> None:
        super().__init__()
        width = shape.width
        self.attention = host.attention
        self.modulation = host.linear(width, 3 * width)
        self.expand = host.linear(width, 3 * width + shape.hidden)
        self.norms = HeadNorms(shape.head_size)
        self.contract = host.linear(width + shape.hidden, width)

    def forward(self, x: Tensor, vector: Tensor, table: Tensor) -> Tensor:
        shift, scale, gate = _modulation(self.modulation, vector, 3)
        _, normed = residual_norm(x, None, None, 1 + scale, shift, vector.dtype)
        qkv, hidden = self.expand(normed).tensor_split([3 * x.shape[-1]], dim=-1)
        parts = [self.attention(*self.norms(qkv, table)), F.gelu(hidden, approximate="tanh")]
        return torch.addcmul(x, gate, self.contract(torch.cat(parts, dim=-1)))
