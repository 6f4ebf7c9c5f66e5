"""The node that attaches an adapter to a VAR model."""

from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ..pipelines.control import Control
from ..pipelines.infinity import InfinityPipeline
from . import schema
from .host import tensors
from .host.folders import ADAPTERS
from .schema import VARModelType


class ApplyReferenceAttention(io.ComfyNode):
    """Attaches a ScaleWeaver adapter and its condition map. Chain it for several conditions."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            VARModelType.Input("model", tooltip="The model to control. It is not changed."),
            schema.choice(
                "adapter",
                ADAPTERS.options(),
                "From models/scaleweaver. It must have been trained on this backbone.",
            ),
            schema.number(
                "strength", Control.strength, 4.0, "How strongly it steers. 0 bypasses it."
            ),
            *schema.range_inputs("scales"),
            io.Image.Input(
                "image",
                optional=True,
                tooltip="The condition map, such as edges; one, or one per image. Leave it "
                "unconnected to read the sampler's condition set instead: two such adapters of a "
                "kind take that kind's maps in order.",
            ),
            io.Mask.Input("mask", optional=True, tooltip="It acts only where this is white."),
            schema.invert_input(shown_if={"image": True}),
            schema.text(
                "kind",
                "For an adapter that has learnt several kinds: the map's.",
                optional=True,
            ),
        ]
        outputs = [VARModelType.Output(display_name="model")]
        return schema.node(cls, "Apply Reference Attention (Adapter)", inputs, outputs)

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> str:
        return ADAPTERS.stamp(inputs.get("adapter"))

    @classmethod
    def execute(
        cls,
        model: InfinityPipeline,
        adapter: str,
        image: Tensor | None = None,
        invert: str = "auto",
        **settings: Any,
    ) -> io.NodeOutput:
        given = {} if image is None else tensors.map_arguments(image, invert)
        return io.NodeOutput(model.with_adapter(ADAPTERS.path(adapter), **given, **settings))
