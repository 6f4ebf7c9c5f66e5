"""The VAR sampler node."""

from typing import Any

from comfy_api.latest import io

from ..models.conditions import ConditionSet
from ..models.generation import NO_CONDITIONS, VARModel, generate
from ..models.infinity.speed import SPEEDS
from ..models.request import MAX_BATCH, MAX_SIDE, PER_SCALE, Request, parse_per_scale
from . import sockets
from .runtime import ComfyRuntime


def _side(name: str) -> io.Input:
    return io.Int.Input(
        name,
        default=0,
        min=0,
        max=MAX_SIDE,
        tooltip=f"The output's {name}. 0 follows the source or the condition. The model draws at "
        "its trained size, and the picture is then resized.",
    )


def _per_scale(name: str) -> io.Input:
    return io.String.Input(
        f"{name}_per_scale",
        default="",
        optional=True,
        tooltip=f"One {name} for each scale, coarse to fine, such as '4 4 3 3 2'. If it is not "
        "empty, it replaces the single value.",
    )


class ScaleWeaverSampler(io.ComfyNode):
    """Generates pictures with a VAR model, coarse to fine."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="ScaleWeaverSampler",
            display_name="ScaleWeaver Sampler",
            category=sockets.CATEGORY,
            description=cls.__doc__,
            inputs=[
                sockets.VARModelType.Input("model", tooltip="A VAR model, controlled or not."),
                io.String.Input(
                    "prompt",
                    default="a red ball with blue shapes on a white background",
                    multiline=True,
                    tooltip="What to draw. It is cut at 512 tokens, and has no token weights.",
                ),
                io.String.Input(
                    "negative",
                    default="",
                    multiline=True,
                    tooltip="What to move away from. Empty uses the model's unconditional text.",
                ),
                _side("width"),
                _side("height"),
                io.Int.Input(
                    "batch_size",
                    default=1,
                    min=1,
                    max=MAX_BATCH,
                    tooltip="How many pictures. At 1, a batch of conditions gives a picture each.",
                ),
                sockets.seed_input("The first picture's seed. The next ones count up from it."),
                sockets.number("text_guidance", 3.0, 100, "How closely to follow the prompt."),
                sockets.number(
                    "image_guidance",
                    1.0,
                    100,
                    "How closely to follow the conditions. Any value but 1 costs a third pass.",
                ),
                sockets.number("temperature", 0.5, 100, "Lower is tidier, and higher more varied."),
                sockets.number("top_p", 0.97, 1, "A bit this likely is taken outright. 0 is off."),
                io.Combo.Input(
                    "speed",
                    options=list(SPEEDS),
                    tooltip="exact is the model's own result. The others lose what they name.",
                ),
                sockets.ConditionsType.Input(
                    "conditions",
                    optional=True,
                    tooltip="A condition set. Each of its kinds needs an adapter on the model.",
                ),
                *map(_per_scale, PER_SCALE),
            ],
            outputs=[
                io.Image.Output("image", tooltip="The pictures."),
                io.Image.Output(
                    "selection",
                    display_name="selection",
                    tooltip="For each scale of the first picture, which condition each token read.",
                ),
            ],
        )

    @classmethod
    def execute(
        cls,
        model: VARModel,
        batch_size: int,
        conditions: ConditionSet = NO_CONDITIONS,
        **settings: Any,
    ) -> io.NodeOutput:
        for name in PER_SCALE:
            if text := settings.pop(f"{name}_per_scale", "").strip():
                settings[name] = parse_per_scale(text, f"{name}_per_scale")
        result = generate(model, Request(batch=batch_size, **settings), ComfyRuntime(), conditions)
        return io.NodeOutput(*map(sockets.to_image, result))
