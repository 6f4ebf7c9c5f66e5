"""Counts the GPU work that real code asks for on the meta device, and projects its time.

Each operation that is not a view takes the longest of its arithmetic, its memory traffic and a
fixed minimum. It starts once the host has launched it and the one before has ended.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import comfy_kitchen
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from instruments import META, MetaDevice, on_meta
from ponderweaver.kernels.fused import BACKENDS, Fused
from ponderweaver.models.loading import weight_bytes
from ponderweaver.pipelines.runtime import Runtime

aten = torch.ops.aten

SHORTEST_KERNEL = 2e-6
# The host's seconds per launch, in a run without Triton and in one with it.
LAUNCH, LAUNCH_WITH_TRITON = 15e-6, 25e-6
# Bytes per second between the GPU and RAM that is not pinned.
TRANSFER_RATE = 12e9
# What the CUDA context and the desktop take of a GPU's memory.
RESERVED_BYTES = 1 << 30

ALLOCATIONS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)
# These do not read their first argument.
OVERWRITING = (aten.copy_, aten.fill_, aten.zero_, aten.zeros_like, aten.ones_like, aten.new_zeros)
# These read only what they return.
GATHERS = (aten.index, aten.index_select, aten.embedding)


class GPU(NamedTuple):
    """Assumed 16-bit FLOP/s in products and in attention, bytes/s, memory, and int8 OP/s."""

    name: str
    matmul: float
    attention: float
    bandwidth: float
    memory: int
    int8: float


RTX_4090 = GPU("RTX 4090", 160e12, 150e12, 0.9e12, 24 << 30, 450e12)
# It has 35% of the 4090's arithmetic, and half of its bandwidth.
RTX_4070 = GPU("RTX 4070, 12 GB", 56e12, 52.5e12, 0.45e12, 12 << 30, 157.5e12)
H100 = GPU("H100", 700e12, 500e12, 2.7e12, 80 << 30, 1400e12)


class Operation(NamedTuple):
    """One kernel or transfer. With `synchronises`, the host waits until it has ended."""

    flops: int = 0
    traffic: int = 0
    rate: str = "matmul"
    uploaded: int = 0
    downloaded: int = 0
    synchronises: bool = False

    def seconds(self, gpu: GPU) -> float:
        """Return the time for which it occupies a GPU."""
        return max(
            self.flops / getattr(gpu, self.rate),
            self.traffic / gpu.bandwidth,
            (self.uploaded + self.downloaded) / TRANSFER_RATE,
            SHORTEST_KERNEL,
        )


class Counts(NamedTuple):
    """A run's totals. `traffic` is the bytes read and written outside products and attention."""

    flops: int
    traffic: int
    launches: int
    synchronisations: int
    uploaded: int

    def row(self) -> list[Any]:
        """Return the cells for `COUNT_COLUMNS`."""
        flops, traffic, launches, synchronisations, uploaded = self
        return [flops / 1e12, traffic / 1e9, launches, synchronisations, uploaded / 1e9]


COUNT_COLUMNS = ["TFLOP", "GB moved", "Launches", "Syncs", "GB uploaded"]


@dataclass(frozen=True)
class Projection:
    """A run's operations, and the most bytes that it held beside those that it began with."""

    operations: Sequence[Operation]
    launch_seconds: float
    peak_bytes: int

    @property
    def counts(self) -> Counts:
        """The totals, which are the same on every GPU."""
        return Counts(
            sum(x.flops for x in self.operations),
            sum(x.traffic for x in self.operations if not x.flops),
            len(self.operations),
            sum(x.synchronises for x in self.operations),
            sum(x.uploaded for x in self.operations),
        )

    def seconds(self, gpu: GPU) -> float:
        """Return the projected time on a GPU."""
        host = device = 0.0
        for operation in self.operations:
            host += self.launch_seconds
            device = max(host, device) + operation.seconds(gpu)
            if operation.synchronises:
                host = device
        return device


def project(work: Callable[[], object], backends: Sequence[str] = tuple(BACKENDS)) -> Projection:
    """Run `work`, whose models are on the meta device, and return its counts, times and peak.

    A `Fused` function that runs without gradients takes the first of the `backends` that has it.
    """
    with on_meta() as meta, _Recorder(meta, backends) as recorder, recorder.fusing():
        work()
    launch = LAUNCH_WITH_TRITON if recorder.used_triton else LAUNCH
    return Projection(recorder.operations, launch, meta.peak)


class ProjectedRuntime(Runtime):
    """The command line's offloading, for a GPU's memory. Moving a model counts as its transfer."""

    def __init__(self, gpu: GPU) -> None:
        super().__init__(META)
        self.gpu = gpu

    def free_bytes(self) -> float:
        """Return the memory beside the resident models."""
        return self.gpu.memory - RESERVED_BYTES - weight_bytes(self.resident)

    def load(self, modules: Sequence[nn.Module], working_bytes: float) -> None:
        """Load and offload as `Runtime` does, with the weights left on the meta device."""
        before = set(self.resident)
        with mock.patch.object(nn.Module, "cpu", lambda module: module):
            super().load(modules, working_bytes)
        for module in before ^ set(self.resident):
            for weight in module.parameters():
                in_ram = torch.empty((), dtype=weight.dtype).expand(weight.shape)
                target, source = (in_ram, weight) if module in before else (weight, in_ram)
                target.detach().copy_(source)


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def _traffic(tensors: Iterable[Tensor]) -> int:
    """Return the bytes of the GPU's tensors. A broadcast dimension is read once."""
    return sum(
        x.itemsize * math.prod(n for n, stride in zip(x.shape, x.stride(), strict=True) if stride)
        for x in tensors
        if x.is_meta
    )


def _operation(function: Any, arguments: Any, options: Any, result: Any) -> Operation | None:
    """Return what a call of an ATen function costs a GPU, or None if it launches nothing."""
    kind, inputs, outputs = function.overloadpacket, _tensors(arguments), _tensors(result)
    if not any(x.is_meta for x in inputs + outputs):
        return None
    if kind is aten._local_scalar_dense:
        return Operation(downloaded=inputs[0].itemsize, synchronises=True)
    if kind is aten.lift_fresh:  # A tensor made from Python numbers.
        return Operation(uploaded=result.nbytes, synchronises=True)
    if kind in (aten._to_copy, aten.copy_) and inputs[-1].is_meta != result.is_meta:
        waits = not (options.get("non_blocking") or any(arguments[2:]))
        up, down = (result.nbytes, 0) if result.is_meta else (0, result.nbytes)
        return Operation(uploaded=up, downloaded=down, synchronises=waits)
    reshapes = kind is aten._unsafe_view or torch.Tag.inplace_view in function.tags
    if function.is_view or reshapes or kind in ALLOCATIONS:
        return None
    formula = flop_registry.get(aten.addmm if kind is aten._addmm_activation else kind)
    flops = formula(*arguments, **options, out_val=result) if formula else 0
    read = inputs[1:] if kind in OVERWRITING else inputs
    read = outputs if kind in GATHERS else read
    rate = "attention" if "attention" in kind.__name__ else "matmul"
    return Operation(flops, _traffic(read + (outputs or inputs[:2])), rate)


class _Recorder(TorchDispatchMode):
    """Lists the operations that reach the meta device."""

    def __init__(self, meta: MetaDevice, backends: Sequence[str]) -> None:
        super().__init__()
        self.meta, self.backends, self.used_triton = meta, backends, False
        self.operations: list[Operation] = []

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        result = function(*arguments, **(options or {}))
        if operation := _operation(function, arguments, options or {}, result):
            self.operations.append(operation)
        return result

    @contextlib.contextmanager
    def fusing(self) -> Iterator[None]:
        """Count fused functions and 8-bit products as a GPU runs them."""
        with (
            mock.patch.object(Fused, "__call__", lambda *arguments: self._fused(*arguments)),
            mock.patch.object(comfy_kitchen, "int8_linear", self._int8_linear),
        ):
            yield

    def _fused(self, fused: Fused[..., Any], *arguments: Any) -> Any:
        """A Triton kernel is one pass over its arguments and results. A library's is run."""
        usable = self.backends if arguments[0].is_meta and not torch.is_grad_enabled() else ()
        backend = next((x for x in usable if fused.kernel(x)), None)
        if backend and backend != "triton" and (kernel := fused.kernel(backend)):
            return kernel(*arguments)
        first, peak = len(self.operations), self.meta.peak
        result = fused.definition(*arguments)
        if backend:
            touched = {id(x): x for x in _tensors((arguments, result))}
            self.operations[first:] = [Operation(traffic=_traffic(touched.values()))]
            self.meta.peak, self.used_triton = max(peak, self.meta.held), True
        return result

    def _int8_linear(
        self, x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, *_: Any, **__: Any
    ) -> Tensor:
        """comfy-kitchen's CUDA form quantises x, widens any bias, and multiplies."""
        result = x.new_empty(*x.shape[:-1], len(weight))
        self.operations.append(Operation(traffic=x.nbytes + x.numel()))
        if bias is not None:
            bias.float()
        traffic = x.numel() + weight.nbytes + result.nbytes
        self.operations.append(Operation(2 * x.numel() * len(weight), traffic, "int8"))
        return result
