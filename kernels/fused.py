"""Runs a fused kernel in place of its torch definition, once the two have been seen to agree."""

import functools
import importlib
import importlib.util
import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, Generic, ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Largest error allowed, over the largest value: a few roundings of the least exact type in use.
TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 1e-4}


def has_kitchen(dtype: torch.dtype) -> bool:
    """Tell whether comfy-kitchen has GPU kernels here. Its rotary one takes only 16-bit types."""
    if dtype.itemsize != 2 or not importlib.util.find_spec("comfy_kitchen"):
        return False
    found = importlib.import_module("comfy_kitchen").list_backends()
    usable = (x for name, x in found.items() if name in ("cuda", "hip") and not x["disabled"])
    return any(x["available"] and "rms_rope_" in x["capabilities"] for x in usable)


def has_cublas(_: torch.dtype) -> bool:
    """Tell whether torch was built for NVIDIA's GPUs."""
    return torch.version.cuda is not None


def has_triton(_: torch.dtype) -> bool:
    """Tell whether Triton is installed."""
    return importlib.util.find_spec("triton") is not None


# In order of preference. The libraries' kernels have run on many GPUs, and the pack's on none.
BACKENDS = {"kitchen": has_kitchen, "cublas": has_cublas, "triton": has_triton}


class Fused(Generic[Arguments, Result]):
    """A torch function, whose kernels have the same name and arguments in `<module>_<backend>`.

    Each combination of types and widths is compared on its first call. Once any kernel cannot be
    built, or differs, its back end is not used again. Arguments are positional, and a kernel may
    overwrite the first `scratch` of them.
    """

    failed: ClassVar[set[str]] = set()

    def __init__(self, definition: Callable[Arguments, Result]) -> None:
        self.definition, self.scratch = definition, 0
        self.chosen: dict[Hashable, Callable[..., Result]] = {}
        functools.update_wrapper(self, definition)

    def kernel(self, backend: str) -> Callable[..., Result] | None:
        """Return a back end's form, if there is one. Its library is imported here."""
        name = f"{self.definition.__module__}_{backend}"
        module = importlib.util.find_spec(name) and importlib.import_module(name)
        return getattr(module, self.definition.__name__, None)

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if kwargs or not can_fuse(args[0]):
            return self.definition(*args, **kwargs)
        signature = _signature(args), len(Fused.failed)
        if signature not in self.chosen:
            self.chosen[signature] = self._choose(args)
        return self.chosen[signature](*args)

    def error(self, kernel: Callable[..., Result], args: Sequence[Any]) -> float:
        """Return a kernel's worst error, in tolerances, over its results and what it writes."""
        definition: Callable[..., Result] = self.definition
        wanted, got = (_outcome(form, args, self.scratch) for form in (definition, kernel))
        tolerance = max(TOLERANCES[tensor.dtype] for tensor in wanted)
        errors = [
            (a - b).abs_().max().float() / a.abs().max().float().clamp_min(1e-6)
            for a, b in zip(wanted, got, strict=True)
        ]
        return torch.stack(errors).nan_to_num(torch.inf).max().item() / tolerance

    def _choose(self, args: Sequence[Any]) -> Callable[..., Result]:
        for backend, is_usable in BACKENDS.items():
            try:
                usable = backend not in Fused.failed and is_usable(args[0].dtype)
                if not (kernel := usable and self.kernel(backend)):
                    continue
                if (error := self.error(kernel, args)) <= 1:
                    return kernel
                reason = f"it differs from torch by {error:.1f} times its tolerance"
            except torch.cuda.OutOfMemoryError:
                raise
            except Exception as failure:  # There are many kinds: no compiler, an old GPU, ...
                reason = f"{type(failure).__name__}: {failure}"
            Fused.failed.add(backend)
            logging.warning(
                "PonderWeaver: not using the %s back end, whose %s kernel failed (%s)",
                *(backend, self.definition.__name__, reason),
            )
        return self.definition


def can_fuse(first: Any) -> bool:
    """Tell whether kernels apply: they need a CUDA tensor, and have no gradients."""
    return first.is_cuda and not torch.is_grad_enabled()


def _signature(args: Sequence[Any]) -> Hashable:
    first = args[0]
    channels = first.shape[1 if first.ndim == 4 else -1]
    # A lone token is a case of its own: it sits where rotation does nothing.
    lone = first.numel() == len(first) * channels
    return first.device, channels, lone, *(getattr(arg, "dtype", arg) for arg in args)


def _copy(tensor: Tensor) -> Tensor:
    """Return a copy with the same kind of gaps, so that a kernel's strides are checked too."""
    if tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last):
        return tensor.clone()
    return F.pad(tensor, (0, 0, 0, 1))[..., :-1, :]


def _outcome(form: Callable[..., Any], args: Sequence[Any], scratch: int) -> list[Tensor]:
    copies = [_copy(arg) if isinstance(arg, Tensor) else arg for arg in args]
    result = form(*copies)
    results = result if isinstance(result, tuple) else (result,)
    tensors = [value for value in (*results, *copies[scratch:]) if isinstance(value, Tensor)]
    # Keys are far longer than values, and would hide an error in them.
    return [part for x in tensors for part in (x if x.ndim == 5 else [x])]
