"""The layer classes and attention that models are built from: ComfyUI's, or plain torch's."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.attention import Attention, torch_attention
from .int8 import Int8Linear

# Holds a linear layer's weight and bias, on an input's device and in its type.
Fetch = Callable[[Any, Tensor], contextlib.AbstractContextManager[Any]]


def _cast(layer: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
    return layer.weight.to(x), None if layer.bias is None else layer.bias.to(x)


def cast_weights(layer: nn.Linear, x: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Hold a layer's own weight and bias, cast for an input."""
    return contextlib.nullcontext(_cast(layer, x))


class CastLinear(nn.Linear):
    """A linear layer that computes in its input's type, whatever type its weights are kept in."""

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, *_cast(self, x))


class CastConv2d(nn.Conv2d):
    """A convolution that computes in its input's type."""

    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, *_cast(self, x))


class CastConvTranspose2d(nn.ConvTranspose2d):
    """A transposed convolution that computes in its input's type."""

    def forward(self, x: Tensor, output_size: list[int] | None = None) -> Tensor:
        padding: Any = self.padding
        return F.conv_transpose2d(x, *_cast(self, x), self.stride, padding)


# Given groups of layers that run in turn, yields once before each, with its weights on the device.
Prefetch = Callable[[Sequence[list[nn.Module]], torch.device], Iterable[object]]


def no_prefetch(groups: Sequence[list[nn.Module]], device: torch.device) -> Iterable[object]:
    """Leave each layer to fetch its own weights."""
    return groups


@dataclass(frozen=True)
class Ops:
    """Layer classes and attention.

    A host's layers may keep their weights elsewhere until they run, so models call them, or
    `fetch` their weights.
    """

    linear: Callable[..., nn.Module] = CastLinear
    conv: Callable[..., nn.Module] = CastConv2d
    attention: Attention = torch_attention
    prefetch: Prefetch = no_prefetch
    conv_transpose: Callable[..., nn.Module] = CastConvTranspose2d
    int8_linear: type[Int8Linear] = Int8Linear
    fetch: Fetch = cast_weights


TORCH_OPS = Ops()
