"""What a host program may supply to the models, with defaults for running without one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.attention import Attention, torch_attention


class CastLinear(nn.Linear):
    """A linear layer that computes in its input's type, whatever type its weights are kept in."""

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x), None if self.bias is None else self.bias.to(x))


class CastConv2d(nn.Conv2d):
    """A convolution that computes in its input's type."""

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x)
        return self._conv_forward(x, self.weight.to(x), bias)


@dataclass(frozen=True)
class Host:
    """Layer classes and attention.

    A host's layers may keep their weights elsewhere until they run, so models call them and never
    read their weights.
    """

    linear: Callable[..., nn.Module] = CastLinear
    conv: Callable[..., nn.Module] = CastConv2d
    attention: Attention = torch_attention


STANDALONE = Host()


class Runtime:
    """Where models run, and who watches. This one moves whole models to a device, for good."""

    previews = False

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)

    def room(self) -> float:
        """Return the most working memory that `load` can make free, in bytes."""
        if self.device.type != "cuda":
            return math.inf
        free, _ = torch.cuda.mem_get_info(self.device)
        spare = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return free + spare

    def load(self, modules: Sequence[nn.Module], working_bytes: int) -> None:
        """Make modules ready to run on the device, with this much memory free beside them."""
        for module in modules:
            module.to(self.device)

    def report(self, done: int, total: int, preview: Tensor | None) -> None:
        """Take note of progress. It may raise, to cancel."""
