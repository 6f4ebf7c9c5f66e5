"""PixelPonder as a patch on a stock MODEL. Every sampler goes through it."""

from collections.abc import Callable
from typing import Any

import comfy.ldm.flux.model
import comfy.model_sampling
from cachetools import LRUCache
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...conditions.sets import ConditionSet, check_batches, check_range, check_strength
from ...models.pixelponder.control_net import ControlNet
from ...models.pixelponder.residuals import Step
from ...pipelines.control_net_runner import ControlNetRunner, settle_policy
from .flux import with_residuals
from .runtime import patcher_of
from .schedule import SamplerStep

KEY = "ponderweaver"

# Given each call of the model, and its shares, (conditions, images, height, width), if any acted.
Observer = Callable[[ControlNetRunner, SamplerStep, Tensor | None], None]


class PonderPatch:
    """Wraps each call of the diffusion model: computes the residuals for its blocks to add."""

    def __init__(
        self,
        base_model: Any,
        net: ControlNet,
        conditions: ConditionSet,
        strength: float,
        span: tuple[float, float],
        observer: Observer | None,
    ) -> None:
        self.base_model = base_model
        self.net = net
        self.conditions = conditions.within(*span)
        self.strength = strength
        self.observer = observer
        self.runners: LRUCache = LRUCache(4)

    def __call__(
        self,
        executor: Any,
        x: Tensor,
        timestep: Tensor,
        context: Tensor,
        y: Tensor | None,
        guidance: Tensor | None,
        ref_latents: Any,
        control: Any,
        options: dict[str, Any],
        **kwargs: Any,
    ) -> Tensor:
        check_text_length(self.net, context)
        branches = options.get("cond_or_uncond", [0])
        images = len(x) // len(branches)
        check_batches(self.conditions.batches, images)
        now = SamplerStep.read(options, timestep, self.base_model.model_sampling.percent_to_sigma)
        key = (x.shape[2:], x.device)
        if key not in self.runners:
            self.runners[key] = ControlNetRunner(self.net, self.conditions, x)
        runner = self.runners[key]
        if 0 in branches:
            now.warn_of_idle_conditions(runner.router)
        active = now.active(self.conditions.conditions)
        pooled = x.new_zeros(len(x), self.net.config.pooled_width) if y is None else y
        result = runner(Step(x, timestep, context, pooled), active, self.strength, now.position)
        if result:
            options = with_residuals(options, executor.class_obj, result.residuals)
        if self.observer and 0 in branches:
            shares = result.shares.chunk(len(branches), 1)[branches.index(0)] if result else None
            self.observer(runner, now, shares)
        return executor(x, timestep, context, y, guidance, ref_latents, control, options, **kwargs)


def check_text_length(net: ControlNet, context: Tensor) -> None:
    """Refuse a prompt that is too short for the control net's token arrangement."""
    wanted = net.config.made_for.text_tokens
    if context.shape[1] < wanted:
        raise ValueError(
            f"This control net needs {wanted} text tokens, and a prompt has only "
            f"{context.shape[1]}. Encode each prompt with the Ponder Text Encode node "
            "(PonderTextEncode)."
        )


def check_is_flux(flux: Any) -> None:
    """Refuse a diffusion model of another family."""
    if not isinstance(flux, comfy.ldm.flux.model.Flux):
        raise ValueError(f"PixelPonder controls FLUX.1, and this model is {type(flux).__name__}.")


def _check_model(flux: Any, net: ControlNet) -> None:
    check_is_flux(flux)
    found = (flux.hidden_size, flux.params.context_in_dim, flux.out_channels)
    if found != (net.config.width, net.config.context_width, 64):
        raise ValueError(
            f"This control net is for a FLUX.1 of width {net.config.width}, and does not fit this "
            f"model of width {flux.hidden_size}. The demo control net goes with Load Demo FLUX, "
            "and the released one with FLUX.1 dev or schnell."
        )


def set_shift(model: Any, shift: float) -> None:
    """Set a MODEL's shift μ, unless a node has set it. Schnell has none."""
    sampling = model.get_model_object("model_sampling")
    if isinstance(sampling, comfy.model_sampling.ModelSamplingFlux) and (
        "model_sampling" not in model.object_patches
    ):
        shifted = type(sampling)(model.model.model_config)
        shifted.set_parameters(shift=shift)
        model.add_object_patch("model_sampling", shifted)


def apply_control(
    model: Any,
    net: ControlNet,
    conditions: ConditionSet,
    strength: float,
    span: tuple[float, float],
    observer: Observer | None = None,
) -> Any:
    """Return a controlled clone of a MODEL, at the control net's shift. Strength 0 bypasses it."""
    check_range(*span)
    check_strength(strength)
    if not strength:
        return model
    _check_model(model.model.diffusion_model, net)
    settle_policy(net, conditions)
    patched = model.clone()
    set_shift(patched, net.config.made_for.shift)
    patch = PonderPatch(model.model, net, conditions, strength, span, observer)
    patched.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, KEY, patch)
    patcher = patcher_of(net)
    others = [p for p in patched.get_additional_models_with_key(KEY) if not p.is_clone(patcher)]
    patched.set_additional_models(KEY, [*others, patcher])
    return patched
