"""Nodes that edit an image with a VAR model."""

from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ..pipelines.infinity import InfinityPipeline
from ..pipelines.request import MAX_SIDE
from ..pipelines.source import Source
from ..pipelines.style import MAX_STRENGTH, Style
from . import schema
from .host import tensors
from .schema import VARModelType


def _strength(name: str, tooltip: str) -> io.Input:
    needs = {"mask" if name == "mask_strength" else "source_prompt": True}
    return schema.number(name, getattr(Source, name), 1.0, tooltip, optional=True, shown_if=needs)


def _pixels(name: str, tooltip: str) -> io.Input:
    default, needs = getattr(Source, name), {"mask": True}
    return schema.count(name, default, 0, MAX_SIDE, tooltip, optional=True, shown_if=needs)


class ApplySourceImage(io.ComfyNode):
    """Starts from an image: variations, inpainting, outpainting and prompt edits."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            VARModelType.Input("model", tooltip="Any VAR model; it needs no adapter."),
            io.Image.Input("image", tooltip="An image, or a palette or blur map."),
            schema.number(
                "strength",
                Source.strength,
                1.0,
                "For a variation, the share of scales to generate anew: 0 returns the image and 1 "
                "ignores it. It is not used with a mask or a source prompt.",
                shown_if={"mask": False, "source_prompt": False},
            ),
            schema.text(
                "source_prompt",
                "Describe the source as it is, to change only what the sampler's "
                "prompt says differently.",
                multiline=True,
            ),
            io.Mask.Input(
                "mask",
                optional=True,
                tooltip="Its white part changes, with a margin of grow plus feather. Grey blends.",
            ),
            _strength(
                "mask_strength",
                "How much changes inside the mask: 1 replaces it, about 0.3 touches it up and "
                "keeps its texture, and 0 returns the image.",
            ),
            _strength(
                "prompt_strength",
                "How readily a prompt edit departs from the source. The default suits colours, a "
                "new shape needs about 1, and 0 returns the image.",
            ),
            _pixels("grow", "Widens the mask by this many of the source's pixels."),
            _pixels("feather", "Then fades it out over this many more."),
            _pixels(
                "context",
                "How many of the source's pixels the model sees around each masked region, at "
                "least. Less gives finer detail. 0 takes a quarter of the region's longer side. "
                "Outpainting always sees the whole image.",
            ),
        ]
        outputs = [VARModelType.Output(display_name="model")]
        return schema.node(cls, "Apply Source Image (Inpaint, Edit)", inputs, outputs)

    @classmethod
    def execute(
        cls, model: InfinityPipeline, image: Tensor, source_prompt: str, **settings: Any
    ) -> io.NodeOutput:
        pixels = tensors.channels_first(image)
        return io.NodeOutput(model.with_source(pixels, prompt=source_prompt, **settings))


class ApplyStyleReference(io.ComfyNode):
    """Gives the output the colours and look of a reference image, and keeps its layout."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            VARModelType.Input("model", tooltip="Any VAR model, with or without adapters."),
            io.Image.Input("image", tooltip="The style reference, of any size and shape."),
            schema.number(
                "strength",
                Style.strength,
                MAX_STRENGTH,
                "How far to move toward the reference. 0 is off, and 1 is the published recipe's.",
            ),
            io.Boolean.Input(
                "keep_layout",
                default=Style.keep_layout,
                tooltip="Holds the outlines closer to those of the unstyled image. Off is the "
                "published recipe alone.",
            ),
        ]
        outputs = [VARModelType.Output(display_name="model")]
        return schema.node(cls, "Apply Style Reference", inputs, outputs)

    @classmethod
    def execute(cls, model: InfinityPipeline, image: Tensor, **settings: Any) -> io.NodeOutput:
        return io.NodeOutput(model.with_style(tensors.channels_first(image), **settings))
