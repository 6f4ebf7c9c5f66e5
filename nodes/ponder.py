"""Nodes that sample with a PixelPonder control net."""

from typing import Any

import comfy.samplers
import nodes as stock_nodes
from comfy_api.latest import io
from torch import Tensor

from ..conditions.selection_sheet import Selection, step_selection
from ..conditions.sets import ConditionSet
from ..models.pixelponder.control_net import STEPS, STRENGTH, ControlNet
from ..pipelines.control_net_runner import ControlNetRunner
from . import schema
from .host import tensors
from .host.flux_patch import apply_control, check_text_length
from .host.schedule import SamplerStep


def _control_inputs() -> list[io.Input]:
    return [
        io.Model.Input("model", tooltip="A FLUX.1 model, with any LoRAs. It is not changed."),
        schema.ControlNetType.Input("control_net", tooltip="A PixelPonder control net."),
        schema.ConditionsType.Input("conditions", tooltip="The condition set."),
        schema.number("strength", STRENGTH, 4.0, "How strongly it steers. 0 bypasses it."),
        *schema.denoising_range_inputs(),
    ]


class _Recorder:
    """Keeps the first image's shares at each call of the model."""

    def __init__(self) -> None:
        self.calls: dict[float, Tensor | None] = {}

    def __call__(self, runner: ControlNetRunner, now: SamplerStep, shares: Tensor | None) -> None:
        self.runner, self.sigmas = runner, now.sigmas
        self.calls[now.sigma] = None if shares is None else shares[:, 0].cpu()

    def selection(self) -> Selection:
        """Return one map a step, though some samplers also call the model between steps."""
        if not self.calls:
            return Selection("No control: strength or denoise is 0")
        nearest = (min(self.calls, key=lambda x: abs(x - sigma)) for sigma in self.sigmas)
        shares, runner = [self.calls[sigma] for sigma in nearest], self.runner
        return step_selection(runner.router, runner.policy, shares)


class ApplyPonderControl(io.ComfyNode):
    """Patches a FLUX model with a PixelPonder control net, for KSampler and custom samplers."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = _control_inputs()
        outputs = [io.Model.Output(display_name="model")]
        return schema.node(cls, "Apply Ponder Control", inputs, outputs)

    @classmethod
    def execute(
        cls,
        model: Any,
        control_net: ControlNet,
        conditions: ConditionSet,
        strength: float,
        start: float,
        end: float,
    ) -> io.NodeOutput:
        return io.NodeOutput(apply_control(model, control_net, conditions, strength, (start, end)))


class PonderSampler(io.ComfyNode):
    """Samples FLUX under several conditions, and shows which one each patch followed."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        samplers = comfy.samplers.KSampler
        inputs = [
            *_control_inputs(),
            io.Conditioning.Input("positive", tooltip="The prompt, from Ponder Text Encode."),
            io.Latent.Input("latent_image", tooltip="Ponder Empty Latent gives the best size."),
            schema.seed_input("The seed of the noise."),
            schema.count("steps", STEPS, 1, 10000, "Denoising steps."),
            schema.number("cfg", 1.0, 100, "Guidance away from the negative. FLUX uses 1."),
            io.Combo.Input(
                "sampler_name", samplers.SAMPLERS, default="euler", tooltip="As in KSampler."
            ),
            io.Combo.Input(
                "scheduler", samplers.SCHEDULERS, default="simple", tooltip="As in KSampler."
            ),
            schema.number("denoise", 1.0, 1.0, "Below 1, it keeps some of the latent."),
            io.Conditioning.Input(
                "negative",
                optional=True,
                tooltip="Used when cfg is not 1. Zeros if unconnected.",
            ),
        ]
        outputs = [
            io.Latent.Output("latent", display_name="LATENT", tooltip="The denoised latent."),
            *schema.selection_outputs("at each step, in the first image"),
        ]
        return schema.node(cls, "Ponder Sampler", inputs, outputs)

    @classmethod
    def execute(
        cls,
        model: Any,
        control_net: ControlNet,
        conditions: ConditionSet,
        strength: float,
        start: float,
        end: float,
        positive: list[Any],
        latent_image: dict[str, Any],
        negative: list[Any] | None = None,
        **settings: Any,
    ) -> io.NodeOutput:
        if strength:
            for context, _ in positive:
                check_text_length(control_net, context)
        negative = negative or stock_nodes.ConditioningZeroOut().zero_out(positive)[0]
        made_for = {"guidance": control_net.config.made_for.guidance}
        positive, negative = (
            [[context, made_for | extras] for context, extras in prompt]
            for prompt in (positive, negative)
        )
        recorder = _Recorder()
        patched = apply_control(model, control_net, conditions, strength, (start, end), recorder)
        (latent,) = stock_nodes.common_ksampler(
            patched, positive=positive, negative=negative, latent=latent_image, **settings
        )
        return io.NodeOutput(latent, *tensors.selection_images(recorder.selection()))
