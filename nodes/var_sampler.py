"""The VAR sampler node."""

from dataclasses import replace
from typing import Any

from comfy_api.latest import io

from ..conditions.geometry import Frame
from ..pipelines.infinity import InfinityPipeline
from ..pipelines.request import MAX_SIDE, PER_SCALE, Request, parse_per_scale
from ..pipelines.speed import SPEEDS
from . import schema
from .host import tensors
from .host.runtime import ComfyRuntime

EXAMPLES = {"text_guidance": "4 4 3 3 2", "image_guidance": "2 1.5 1", "temperature": "1 0.5"}


def _side(name: str) -> io.Input:
    return schema.count(
        name,
        0,
        0,
        MAX_SIDE,
        f"The output's {name}. 0 keeps the shape of the source or the first map. With both at 0, "
        "the size is the source's, or else the model's trained one. The model always works at its "
        "trained size, and the image is then resized. A source with a mask keeps its own size.",
    )


def _per_scale(name: str) -> io.Input:
    tooltip = (
        f"Values of {name} from the coarsest scale to the finest, such as '{EXAMPLES[name]}'. Any "
        "number of them is spread over the scales. They replace the single value."
    )
    return schema.text(f"{name}_per_scale", tooltip, optional=True, advanced=True)


class ScaleWeaverSampler(io.ComfyNode):
    """Generates images with a VAR model, coarse to fine."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            schema.VARModelType.Input("model", tooltip="A VAR model, controlled or not."),
            io.String.Input(
                "prompt",
                default="a red ball with blue shapes on a white background",
                multiline=True,
                tooltip="What to generate. It is cut at 512 tokens (64 on the demo), and has no "
                "token weights.",
            ),
            schema.text(
                "negative",
                "What to move away from. Empty uses the model's unconditional text.",
                multiline=True,
            ),
            _side("width"),
            _side("height"),
            schema.batch_size_input(),
            schema.seed_input("The first image's seed. The next ones count up from it."),
            schema.number(
                "text_guidance", Request.text_guidance, 100, "How closely to follow the prompt."
            ),
            schema.number(
                "image_guidance",
                Request.image_guidance,
                100,
                "How closely to follow the conditions, if there are any. A value other than 1 or "
                "text_guidance costs a third pass.",
            ),
            schema.number(
                "temperature", Request.temperature, 100, "Lower is tidier, and higher more varied."
            ),
            schema.number(
                "top_p",
                Request.top_p,
                1,
                "A bit this likely is taken outright. 0 is off.",
                advanced=True,
            ),
            schema.choice(
                "speed",
                SPEEDS,
                "exact is the model's own result. The others are faster, and change the image. "
                "skip fine guidance runs the finest scales unguided. sparse does too, and runs "
                "them only where there is detail. skip fine detail leaves the finest out.",
            ),
            schema.ConditionsType.Input(
                "conditions",
                optional=True,
                tooltip="A condition set. Each of its kinds needs an adapter on the model.",
            ),
            *map(_per_scale, PER_SCALE),
        ]
        outputs = [
            io.Image.Output("image", display_name="IMAGE", tooltip="The images."),
            *schema.selection_outputs("at each scale, in the first image or crop"),
        ]
        return schema.node(cls, "ScaleWeaver Sampler", inputs, outputs)

    @classmethod
    def execute(cls, model: InfinityPipeline, batch_size: int, **settings: Any) -> io.NodeOutput:
        for name in PER_SCALE:
            if text := settings.pop(f"{name}_per_scale", "").strip():
                settings[name] = parse_per_scale(text, f"{name}_per_scale")
        result = replace(model, runtime=ComfyRuntime())(batch=batch_size, **settings)
        image = tensors.to_image(result.tensors)
        if model.source is None or model.source.mask is None:
            size = image.shape[1], image.shape[2]
            frame = Frame(size, model.backbone.canvas_for(size))
            tensors.generated_side[image] = max(frame.inner)
        return io.NodeOutput(image, *tensors.selection_images(result.routing))
