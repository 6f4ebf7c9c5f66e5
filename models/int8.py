"""A linear layer that multiplies in 8-bit integers, through comfy-kitchen.

Weights and activations are first turned by the same block Hadamard matrix (QuaRot, ConvRot). That
leaves their product alone, and spreads an outlier over a group of channels before it is rounded.
"""

import contextlib
import importlib
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

GROUP_SIZES = (256, 64, 16, 4)
# Quantising this many weights at a time keeps them in the CPU's cache, and halves the time.
CHUNK = 1 << 20


@cache
def kitchen() -> Any:
    """Return comfy-kitchen, or say how to get it."""
    try:
        library = importlib.import_module("comfy_kitchen")
        torch.ops.comfy_kitchen.quantize_int8_convrot_weight  # noqa: B018
    except (ImportError, AttributeError) as error:
        raise ValueError(
            "The precision int8 needs comfy-kitchen 0.2.31 or later. Update ComfyUI, which "
            "installs it, or run: pip install -U comfy-kitchen"
        ) from error
    return library


class Int8Linear(nn.Module):
    """Weights have a scale for each output channel, and activations one for each token."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        """Make an empty layer, given the shapes of the one that it replaces."""
        super().__init__()
        self.group = next(size for size in GROUP_SIZES if weight.shape[1] % size == 0)
        self.weight = nn.Parameter(weight.to(torch.int8), requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
        # Hosts move only a layer's weight and bias, so this follows the inputs.
        self.scale = torch.empty(0)

    def quantise(self, weight: Tensor) -> Tensor:
        """Return the integer form of a weight, and keep its scales."""
        kitchen()
        quantise = torch.ops.comfy_kitchen.quantize_int8_convrot_weight
        rows = weight.split(max(1, CHUNK // weight.shape[1]))
        parts = [quantise(part.float(), self.group) for part in rows]
        integers, self.scale = map(torch.cat, zip(*parts, strict=True))
        return integers

    @contextlib.contextmanager
    def fetched(self, x: Tensor) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Yield the weight and the bias on an input's device."""
        yield self.weight.to(x.device), None if self.bias is None else self.bias.to(x)

    def forward(self, x: Tensor, activation: str | None = None) -> Tensor:
        """Multiply. An `activation`, such as "gelu_tanh", is first applied to x, at no cost."""
        self.scale = self.scale.to(x.device)
        with self.fetched(x) as (weight, bias):
            options = {"convrot": True, "convrot_groupsize": self.group, "input_act": activation}
            return kitchen().int8_linear(x, weight, self.scale, bias, x.dtype, **options)
