"""ComfyUI's FLUX: building a narrow one, and adding a control net's residuals to its blocks."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import comfy.ldm.flux.model
import comfy.model_management
import comfy.supported_models
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..kernels.attention import Attention
from ..models.ponder.control_net import MadeFor
from ..models.ponder.residuals import Residuals, Step, spread
from ..models.precision import training_type

BlockPatch = Callable[[dict[str, Any], dict[str, Any]], dict[str, Tensor]]


def build_flux(shape: dict[str, Any], dtype: torch.dtype, device: str | None = None) -> Any:
    """Return the host's FLUX model at any size, without weights. `shape` holds its FluxParams."""
    fields = {field.name for field in dataclasses.fields(comfy.ldm.flux.model.FluxParams)}
    newer: dict[str, Any] = {"txt_ids_dims": []} if "txt_ids_dims" in fields else {}
    fixed = {"in_channels": 16, "out_channels": 16, "patch_size": 2, "theta": 10000}
    config = comfy.supported_models.Flux(
        {"image_model": "flux", "qkv_bias": True} | fixed | newer | shape
    )
    config.set_inference_dtype(dtype, None)
    return config.get_model({}, "", device)


def _adding(residual: Tensor, earlier: BlockPatch | None) -> BlockPatch:
    def patch(args: dict[str, Any], extra: dict[str, Any]) -> dict[str, Tensor]:
        result = earlier(args, extra) if earlier else extra["original_block"](args)
        tokens = result["img"]
        # Tokens past the residual's end, such as a reference picture's, get nothing.
        missing = tokens.shape[1] - residual.shape[1]
        added = nn.functional.pad(residual, (0, 0, 0, missing)) if missing else residual
        return result | {"img": tokens + added.to(tokens.dtype)}

    return patch


def with_residuals(options: dict[str, Any], flux: Any, residuals: Residuals) -> dict[str, Any]:
    """Return a copy of `transformer_options` that adds residuals after other packs' patches."""
    replacements = options.get("patches_replace", {})
    patches = dict(replacements.get("dit", {}))
    for name, added, blocks in (
        ("double_block", residuals.double, flux.double_blocks),
        ("single_block", residuals.single, flux.single_blocks),
    ):
        for index, residual in enumerate(spread(added, len(blocks))):
            patches[name, index] = _adding(residual, patches.get((name, index)))
    return options | {"patches_replace": replacements | {"dit": patches}}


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
