"""Random weights, and running at real size on the meta device."""

import contextlib
import math
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ponderweaver.models.precision import Precision

aten = torch.ops.aten

META = torch.device("meta")
BF16 = Precision.named("bf16", torch.bfloat16)


def random_tensors(
    keys: Mapping[str, Sequence[int]], device: torch.device | str, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Return weights for a key list, scaled to keep activations near 1. Speed ignores values."""
    noise = torch.randn(1 << 20, device=device)

    def fill(shape: Sequence[int]) -> Tensor:
        count = math.prod(shape)
        scaled = (noise * (math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.3)).to(dtype)
        return scaled[:count].repeat(-(-count // len(noise)))[:count].reshape(shape)

    return {key: fill(shape) for key, shape in keys.items()}


def _signature(value: Any) -> Hashable:
    """Return all of an argument that the layout of a result can depend on."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else repr(value)


class MetaDevice(TorchDispatchMode):
    """Lets real code run on the meta device, and follows the bytes that it would hold there."""

    def __init__(self) -> None:
        super().__init__()
        self.held = self.peak = 0
        self.known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.layouts: dict[Hashable, Any] = {}

    def _run(self, function: Any, arguments: Any, options: Any) -> Any:
        """Call an operator. Torch works layouts out slowly, so those of new tensors are kept."""
        if function.is_view or function._schema.is_mutable or function is aten._unsafe_view.default:
            return function(*arguments, **options)
        key = function, _signature((arguments, *options.items()))
        if key in self.layouts:
            shape, stride, dtype = self.layouts[key]
            return torch.empty_strided(shape, stride, dtype=dtype, device=META)
        result = function(*arguments, **options)
        if isinstance(result, Tensor) and result.is_meta:
            self.layouts[key] = result.shape, result.stride(), result.dtype
        return result

    def _release(self, size: int) -> None:
        self.held -= size

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        first: Any = arguments[0] if arguments else None
        if function is aten._local_scalar_dense.default and first.is_meta:
            return False if first.dtype == torch.bool else 0
        if function is aten.copy_.default and arguments[1].is_meta and not first.is_meta:
            return first
        leaving = options.get("device") == torch.device("cpu")
        if function is aten._to_copy.default and first.is_meta and leaving:
            dtype = options.get("dtype", first.dtype)
            if first.numel() >= 1 << 23:
                return torch.empty(first.shape, dtype=dtype)
            # Caches tell latents apart by their values.
            return (torch.rand if dtype.is_floating_point else torch.zeros)(
                first.shape, dtype=dtype
            )
        # Storage that arrives from outside, such as a weight's, is not counted.
        self.known.update(x.untyped_storage() for x in tree_leaves(arguments) if torch.is_tensor(x))
        result = self._run(function, arguments, options)
        for tensor in tree_leaves(result):
            if torch.is_tensor(tensor) and tensor.is_meta:
                storage = tensor.untyped_storage()
                if storage not in self.known:
                    self.known.add(storage)
                    self.held += storage.nbytes()
                    weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self.held)
        return result


@contextlib.contextmanager
def on_meta() -> Iterator[MetaDevice]:
    """Yield a `MetaDevice`. As on CUDA, attention holds no scores, and RMSNorm is one kernel."""

    def fused(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        return aten._scaled_dot_product_flash_attention(query, key, value)[0]

    def rms_norm(x: Tensor, shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
        return aten.native_layer_norm(x, shape, weight, None, eps or 0)[0]

    with (
        mock.patch.multiple(F, scaled_dot_product_attention=fused, rms_norm=rms_norm),
        MetaDevice() as meta,
    ):
        yield meta


def mapped_files(folder: Path, address: int | None = None) -> set[str]:
    """Return the names of the files in a folder that are mapped, anywhere or at an address."""
    names = set()
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(x, 16) for x in line.split()[0].split("-"))
        if f"{folder}/" in line and (address is None or start <= address < end):
            names.add(line.rpartition("/")[2])
    return names
