"""The node that gives a condition set to a stock ControlNet."""

import math
from typing import Any

import nodes as stock_nodes
import torch
from comfy_api.latest import io

from ..conditions.routing import Moment, mean_shares
from ..conditions.selection_sheet import Selection, step_selection
from ..conditions.sets import ConditionSet, check_strength
from ..models.pixelponder.control_net import PIXELS_PER_CELL, SamplingDefaults
from ..pipelines.union_plan import UnionPlan
from . import schema
from .host import tensors
from .host.set_control import SetControl

LARGEST_PREVIEW = 1024


def _preview(conditions: ConditionSet, steps: int, latent: dict[str, Any] | None) -> Selection:
    """Return the selection of a whole run, at the latent's size or in the first map's shape."""
    members = conditions.conditions
    if latent is None:
        shape = members[0].image.shape[-2:]
        size = SamplingDefaults(side=min(LARGEST_PREVIEW, math.isqrt(shape.numel()))).canvas(shape)
    else:
        height, width = latent["samples"].shape[-2:]
        size = (height * PIXELS_PER_CELL, width * PIXELS_PER_CELL)
    plan = UnionPlan(conditions, size, (size[0] // PIXELS_PER_CELL, size[1] // PIXELS_PER_CELL))
    moments = (Moment.evenly(members, step, steps) for step in range(steps))
    passes = (plan.router.passes(plan.policy, plan.grid, moment) for moment in moments)
    shares = [mean_shares(x)[:, 0] if x else None for x in passes]
    return step_selection(plan.router, plan.policy, shares)


class ApplyConditionSet(io.ComfyNode):
    """Runs a stock union ControlNet on a set of conditions, usually in one pass a step."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            io.Conditioning.Input("positive", tooltip="It may already carry other ControlNets."),
            io.Conditioning.Input("negative", tooltip="It gets the same control."),
            io.ControlNet.Input("control_net", tooltip="One that reads every kind in the set."),
            schema.ConditionsType.Input("conditions", tooltip="The condition set."),
            schema.number("strength", 1.0, 10, "Multiplies each condition's. 0 bypasses it."),
            *schema.denoising_range_inputs(),
            schema.count(
                "preview_steps",
                0,
                0,
                100,
                "The sampler's steps, for the selection and maps outputs. 0 skips their work. "
                "Sampling ignores it.",
            ),
            io.Vae.Input(
                "vae", optional=True, tooltip="For a net that reads encoded maps, as FLUX's do."
            ),
            io.Latent.Input(
                "latent",
                optional=True,
                tooltip="The sampler's latent, so that selection and maps have its shape. Without "
                "it they have the first map's. Sampling ignores it.",
            ),
        ]
        outputs = [
            io.Conditioning.Output("positive_out", display_name="positive"),
            io.Conditioning.Output("negative_out", display_name="negative"),
            *schema.selection_outputs("in the first image, planned for preview_steps even steps"),
        ]
        return schema.node(cls, "Apply Condition Set", inputs, outputs)

    @classmethod
    def execute(
        cls,
        positive: list[Any],
        negative: list[Any],
        control_net: Any,
        conditions: ConditionSet,
        strength: float,
        start: float,
        end: float,
        preview_steps: int,
        vae: Any = None,
        latent: dict[str, Any] | None = None,
    ) -> io.NodeOutput:
        check_strength(strength)
        conditions = conditions.within(start, end)
        shown = Selection("Set preview_steps to see the selection")
        if not strength:
            shown = Selection("No control: strength is 0")
        else:
            control = SetControl(control_net, conditions, strength, vae)
            # The stock node links it into each prompt's chain. Its own map goes unread.
            positive, negative = stock_nodes.ControlNetApplyAdvanced().apply_controlnet(
                positive, negative, control, torch.zeros(1, 1, 1, 3), 1.0, 0.0, 1.0
            )
            if preview_steps:
                shown = _preview(conditions, preview_steps, latent)
        return io.NodeOutput(positive, negative, *tensors.selection_images(shown))
