"""Infinity's convolutional autoencoder, with the checkpoint's names."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.norms import group_norm_silu
from ..ops import TORCH_OPS, Ops
from .vae_strips import decode_in_strips, encode_in_strips


@dataclass(frozen=True)
class VAEConfig:
    """A VAE's shape. `blocks` counts the encoder's per level; the decoder has one more."""

    channels: int
    widths: tuple[int, ...]
    blocks: tuple[int, ...]
    groups: int = 32

    @property
    def stride(self) -> int:
        """Pixels along the side of one latent cell."""
        return 1 << (len(self.widths) - 1)


class NormSiLU(nn.Module):
    """GroupNorm, then SiLU."""

    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.groups = groups
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return group_norm_silu(x, self.weight.to(x.device), self.bias.to(x.device), self.groups)


class ResidualBlock(nn.Module):
    """Two convolutions beside a skip connection."""

    def __init__(self, before: int, after: int, groups: int, ops: Ops) -> None:
        super().__init__()
        self.norm1 = NormSiLU(before, groups)
        self.conv1 = ops.conv(before, after, 3, padding=1)
        self.norm2 = NormSiLU(after, groups)
        self.conv2 = ops.conv(after, after, 3, padding=1)
        self.nin_shortcut = nn.Identity() if before == after else ops.conv(before, after, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv2(self.norm2(self.conv1(self.norm1(x)))).add_(self.nin_shortcut(x))


def _blocks(before: int, after: int, count: int, groups: int, ops: Ops) -> nn.Sequential:
    return nn.Sequential(
        *(ResidualBlock(after if index else before, after, groups, ops) for index in range(count))
    )


def _middle(width: int, groups: int, ops: Ops) -> nn.Sequential:
    first, second = _blocks(width, width, 2, groups, ops)
    return nn.Sequential(OrderedDict(block_1=first, block_2=second))


class Downsample(nn.Module):
    """Halves the sides, by a strided convolution."""

    def __init__(self, width: int, ops: Ops) -> None:
        super().__init__()
        self.conv = ops.conv(width, width, 3, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.pad(x, (0, 1, 0, 1)))


class Upsample(nn.Module):
    """Doubles the sides, then convolves."""

    def __init__(self, width: int, ops: Ops) -> None:
        super().__init__()
        self.conv = ops.conv(width, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.interpolate(x, scale_factor=2.0))

    def transposed(self, ops: Ops) -> nn.Module:
        """Return the same function as one transposed convolution, at 4/9 of the arithmetic.

        After doubling, neighbouring taps read the same input, so their weights can be added.
        """
        conv: Any = self.conv
        padded = F.pad(conv.weight.float().flip(2, 3).transpose(0, 1), (1, 1, 1, 1))
        weight = F.avg_pool2d(padded, 2, stride=1, divisor_override=1).to(conv.weight.dtype)
        with torch.device("meta"):
            layer = ops.conv_transpose(len(weight), len(weight), 4, stride=2, padding=1)
        layer.load_state_dict({"weight": weight, "bias": conv.bias}, assign=True)
        return layer.requires_grad_(False)


class Encoder(nn.Module):
    """Pixels to latent."""

    def __init__(self, config: VAEConfig, ops: Ops) -> None:
        super().__init__()
        widths, groups = config.widths, config.groups
        self.conv_in = ops.conv(3, widths[0], 3, padding=1)
        self.down: Any = nn.ModuleList()
        for level, (width, count) in enumerate(zip(widths, config.blocks, strict=True)):
            block = _blocks(widths[max(level - 1, 0)], width, count, groups, ops)
            resample = Downsample(width, ops) if level < len(widths) - 1 else nn.Identity()
            self.down.append(nn.ModuleDict({"block": block, "downsample": resample}))
        self.mid = _middle(widths[-1], groups, ops)
        self.norm_out = NormSiLU(widths[-1], groups)
        self.conv_out = ops.conv(widths[-1], config.channels, 3, padding=1)

    def forward(self, pixels: Tensor) -> Tensor:
        x = self.conv_in(pixels.contiguous(memory_format=torch.channels_last))
        for level in self.down:
            for layer in (*level.block, level.downsample):
                x = layer(x)
        return self.conv_out(self.norm_out(self.mid(x)))


class Decoder(nn.Module):
    """Latent to pixels, not yet clamped."""

    def __init__(self, config: VAEConfig, ops: Ops) -> None:
        super().__init__()
        widths, groups = config.widths, config.groups
        self.conv_in = ops.conv(config.channels, widths[-1], 3, padding=1)
        self.mid = _middle(widths[-1], groups, ops)
        self.up: Any = nn.ModuleList()
        for level, (width, count) in enumerate(zip(widths, config.blocks, strict=True)):
            block = _blocks(widths[min(level + 1, len(widths) - 1)], width, count + 1, groups, ops)
            resample = Upsample(width, ops) if level else nn.Identity()
            self.up.append(nn.ModuleDict({"block": block, "upsample": resample}))
        self.norm_out = NormSiLU(widths[0], groups)
        self.conv_out = ops.conv(widths[0], 3, 3, padding=1)

    def forward(self, latent: Tensor) -> Tensor:
        x = self.mid(self.conv_in(latent.contiguous(memory_format=torch.channels_last)))
        for level in reversed(self.up):
            for layer in (*level.block, level.upsample):
                x = layer(x)
        return self.conv_out(self.norm_out(x))


class VAE(nn.Module):
    """The autoencoder. Images are (batch, 3, height, width) in [0, 1]; it convolves in `dtype`.

    `in_strips` gives the same result in less memory and more time.
    """

    def __init__(
        self, config: VAEConfig, dtype: torch.dtype = torch.float32, ops: Ops = TORCH_OPS
    ) -> None:
        super().__init__()
        self.config = config
        self.dtype = dtype
        self.encoder = Encoder(config, ops)
        self.decoder = Decoder(config, ops)

    def encode(self, images: Tensor, in_strips: bool = False) -> Tensor:
        """Return the unquantised float32 latent."""
        x = (2 * images - 1).to(self.dtype)
        return (encode_in_strips(self.encoder, x) if in_strips else self.encoder(x)).float()

    def decode(self, latent: Tensor, in_strips: bool = False) -> Tensor:
        """Return float32 images."""
        x = latent.to(self.dtype)
        x = decode_in_strips(self.decoder, x) if in_strips else self.decoder(x)
        return (x.float().clamp(-1, 1) + 1) / 2
