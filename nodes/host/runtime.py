"""ComfyUI's layers, attention, memory management and progress bar, as the models take them."""

import contextlib
import copy
import importlib.util
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import comfy.model_management as management
import comfy.model_patcher
import comfy.ops
import comfy.utils
import torch
from comfy.ldm.modules import attention
from torch import Tensor, nn

from ...conditions.geometry import resize
from ...files.images import to_pillow
from ...kernels.attention import torch_attention
from ...models.int8 import Int8Linear
from ...models.ops import Ops, no_prefetch
from ...models.precision import Precision, best_type
from ...pipelines.runtime import Runtime

PREVIEW_SIDE = 512
# Left for the layers in use, when all the others are offloaded.
STREAMING_BYTES = 1 << 30
# These keep their scores in float32. Any other back end may round or quantise them, and Infinity's
# reach 100, where bfloat16 steps by a half.
EXACT_ATTENTION = (
    attention.attention_pytorch,
    attention.attention_xformers,
    attention.attention_flash,
)
# These are exact given float32 inputs. They are the default where torch's own needs much memory.
CHUNKED_ATTENTION = (attention.attention_sub_quad, attention.attention_split)

_patchers: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


def host_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """Attend through ComfyUI's chosen back end if it is known to be exact, else through torch's."""
    chosen, dtype = attention.optimized_attention, query.dtype
    if chosen in CHUNKED_ATTENTION:
        query, key, value = query.float(), key.float(), value.float()
    elif chosen not in EXACT_ATTENTION:
        return torch_attention(query, key, value, mask)
    return chosen(query, key, value, query.shape[1], mask=mask, skip_reshape=True).to(dtype)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    # On the CPU the host would pick its sub-quadratic attention, which is slower.
    return (torch_attention if query.is_cpu else host_attention)(query, key, value, mask)


def _prefetch(groups: Sequence[list[nn.Module]], device: torch.device) -> Iterator[None]:
    """With dynamic VRAM, have the host fetch a block's weights at once, on its own stream."""
    import comfy.model_prefetch as host

    queue = host.make_prefetch_queue(list(groups), device, {"prefetch_dynamic_vbars": True})
    for group in groups:
        host.prefetch_queue_pop(queue, device, group)
        yield None
    host.prefetch_queue_pop(queue, device, None)


@contextlib.contextmanager
def _fetch(
    layer: nn.Module, x: Tensor, dtype: torch.dtype | None = None
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Yield a layer's weight and bias, from wherever the host keeps them."""
    types = {"dtype": dtype or x.dtype, "bias_dtype": x.dtype}
    state = comfy.ops.cast_bias_weight(layer, device=x.device, offloadable=True, **types)
    try:
        yield state[:2]
    finally:
        comfy.ops.uncast_bias_weight(layer, *state)


class _Int8Linear(Int8Linear, comfy.ops.CastWeightBiasOp):
    """An 8-bit layer that the host can offload and stream, as it does its own."""

    comfy_cast_weights = True

    def fetched(self, x: Tensor) -> Any:
        """Hold the weight and the bias on an input's device."""
        return _fetch(self, x, torch.int8)


OPS = Ops(
    comfy.ops.manual_cast.Linear,
    comfy.ops.manual_cast.Conv2d,
    _attend,
    _prefetch if importlib.util.find_spec("comfy.model_prefetch") else no_prefetch,
    comfy.ops.manual_cast.ConvTranspose2d,
    _Int8Linear,
    _fetch,
)


def precision_named(name: str, model_bytes: int = 0) -> Precision:
    """Return a precision, with auto settled as the host would for a diffusion model."""
    device = management.get_torch_device()
    if management.should_use_bf16(device):
        best = torch.bfloat16
    elif management.should_use_fp16(device):
        best = torch.float16
    else:
        best = best_type(device, model_bytes) if device.type == "cpu" else torch.float32
    return Precision.named(name, best).on(device)


def _can_offload(module: nn.Module) -> bool:
    return any(hasattr(layer, "comfy_cast_weights") for layer in module.modules())


def patcher_of(module: Any) -> Any:
    """Return the ModelPatcher by which the host loads a module. It is freed with the module."""
    if module not in _patchers:
        kind = comfy.model_patcher.ModelPatcher
        if _can_offload(module):
            kind = getattr(comfy.model_patcher, "CoreModelPatcher", kind)
        device, offload = management.get_torch_device(), management.unet_offload_device()
        # A shallow copy shares every layer and weight, and does not keep the module alive.
        _patchers[module] = kind(copy.copy(module), device, offload)
    return _patchers[module]


class ComfyRuntime(Runtime):
    """One node's run."""

    previews = True

    def __init__(self) -> None:
        super().__init__(management.get_torch_device())
        self.bar = comfy.utils.ProgressBar(1)

    def room(self, modules: Sequence[nn.Module]) -> float:
        """Count what the host could free by offloading every model, these too, less reserves."""
        if self.device.type == "cpu":
            return math.inf
        loaded = (x for x in management.loaded_models() if x and x.load_device == self.device)
        freeable = management.get_free_memory(self.device) + sum(x.loaded_size() for x in loaded)
        return freeable - management.extra_reserved_memory() - STREAMING_BYTES

    def load(self, modules: Sequence[nn.Module], working_bytes: float) -> None:
        """Have the host make room. It streams those of its own layers that do not fit."""
        patchers = [patcher_of(module) for module in modules]
        whole = not any(map(_can_offload, modules))
        management.load_models_gpu(patchers, working_bytes, force_full_load=whole)

    def report(self, done: int, total: int, preview: Tensor | None) -> None:
        """Move the bar, show the preview, and stop if the user has cancelled."""
        management.throw_exception_if_processing_interrupted()
        shown = None
        if preview is not None:
            height, width = preview.shape[-2:]
            factor = min(1, PREVIEW_SIDE / max(height, width))
            small = resize(preview, (max(1, round(height * factor)), max(1, round(width * factor))))
            shown = ("JPEG", to_pillow(small[0]), PREVIEW_SIDE)
        self.bar.update_absolute(done, total, shown)
