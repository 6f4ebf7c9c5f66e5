"""The device that models run on: loading, offloading and progress."""

import math
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..files.versions import require_torch
from ..models.loading import weight_bytes


class Runtime:
    """Moves whole models to a device, and earlier ones back when it is short of memory."""

    previews = False

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)
        # Each one's bytes, since counting them takes milliseconds.
        self._resident = weakref.WeakKeyDictionary[nn.Module, int]()

    @property
    def resident(self) -> list[nn.Module]:
        """The modules on the device, earliest first. One that nothing else holds is freed."""
        return list(self._resident)

    def free_bytes(self) -> float:
        """Return the device memory that is free now."""
        if self.device.type != "cuda":
            return math.inf
        spare = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + spare

    def room(self, modules: Sequence[nn.Module]) -> float:
        """Return the most working memory that `load` can make free beside these modules."""
        own = sum(self._resident.get(module) or weight_bytes([module]) for module in modules)
        return self.free_bytes() + sum(self._resident.values()) - own

    def load(self, modules: Sequence[nn.Module], working_bytes: float) -> None:
        """Make modules ready to run on the device, with this much memory free beside them."""
        arriving = [module for module in modules if module not in self.resident]
        for module in [other for other in self.resident if other not in modules]:
            if self.free_bytes() - weight_bytes(arriving) < working_bytes:
                del self._resident[module.cpu()]
        self._resident.update((x.to(self.device), weight_bytes([x])) for x in arriving)

    def load_alone(self, module: nn.Module) -> None:
        """Leave only this module on the device."""
        self.load([module], math.inf)

    def report(self, done: int, total: int, preview: Tensor | None) -> None:
        """Take note of progress. It may raise, to cancel."""


def choose_device(name: torch.device | str | None = None) -> torch.device:
    """Return a device by name, or else the accelerator."""
    require_torch()
    try:
        found = (x for x in ("cuda", "mps") if getattr(torch, x).is_available())
        device = torch.device(name or next(found, "cpu"))
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"Cannot use the device {name}: {error}") from error
    return device
