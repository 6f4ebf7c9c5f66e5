"""ComfyUI's FLUX as a denoiser that gradients pass through."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import comfy.model_management
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..kernels.attention import Attention
from ..models.ponder.control_net import MadeFor
from ..models.ponder.residuals import Residuals, Step
from ..models.precision import training_type
from .flux import build_flux, with_residuals


def _recomputing(forward: Callable[..., Any]) -> Callable[..., Any]:
    def on_copies(*arguments: Any, **options: Any) -> Any:
        copies = {name: options[name].clone() for name in ("img", "txt") if name in options}
        return forward(*(x.clone() for x in arguments), **options | copies)

    return lambda *arguments, **options: checkpoint(
        partial(on_copies, **options), *arguments, use_reentrant=False
    )


class TrainingFlux(nn.Module):
    """A host FLUX of the trainer's own, made a `Denoiser` that gradients pass through.

    With `recompute` it keeps only each block's input, and runs the block again for gradients.
    """

    def __init__(self, flux: Any, attention: Attention, recompute: bool = False) -> None:
        super().__init__()
        self.flux = flux
        self.attention = attention
        for module in flux.modules():
            # Weights may be kept in another type than the one that training computes in.
            if hasattr(module, "comfy_cast_weights"):
                module.comfy_cast_weights = True
            # Blocks add to their input in place, which would spoil what is kept for gradients.
            if isinstance(module, nn.LayerNorm):
                module.register_forward_pre_hook(lambda _, inputs: (inputs[0].clone(),))
        for block in (*flux.double_blocks, *flux.single_blocks) if recompute else ():
            block.forward = _recomputing(block.forward)

    def tensors(self) -> dict[str, Tensor]:
        """Return FLUX's tensors under their published names, which newer hosts change."""
        return {
            k.replace("_norm.weight", "_norm.scale"): x for k, x in self.flux.state_dict().items()
        }

    def forward(self, step: Step, residuals: Residuals | None = None) -> Tensor:
        def attend(
            _: Any, query: Tensor, key: Tensor, value: Tensor, *__: Any, **___: Any
        ) -> Tensor:
            return self.attention(query, key, value)

        options: dict[str, Any] = {"optimized_attention_override": attend}
        if residuals is not None:
            options = with_residuals(options, self.flux, residuals)
        dtype = training_type(step.latent.device)
        latent, context, pooled = (x.to(dtype) for x in (step.latent, step.context, step.pooled))
        guidance = torch.full_like(step.time, MadeFor.guidance)
        return self.flux(latent, step.time, context, pooled, guidance, transformer_options=options)


@contextlib.contextmanager
def gradients_through_flux() -> Iterator[None]:
    """Turn off the fused operations of newer hosts, which have no gradient."""
    before = getattr(comfy.model_management, "in_training", False)
    comfy.model_management.in_training = True
    try:
        yield
    finally:
        comfy.model_management.in_training = before


def training_flux(
    shape: dict[str, Any], tensors: dict[str, Tensor] | None, attention: Attention
) -> TrainingFlux:
    """Return a float32 FLUX of any size for the trainer."""
    model = build_flux(shape, torch.float32)
    if tensors is not None:
        model.load_model_weights(dict(tensors))
    return TrainingFlux(model.diffusion_model, attention)
