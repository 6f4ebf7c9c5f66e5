"""Nodes that give a control net the prompt length and the picture size that it was made for."""

from typing import Any

import torch
from comfy_api.latest import io

from ..models.conditions import ConditionSet, picture_count
from ..models.ponder.control_net import HINT_CHANNELS, PIXELS_PER_CELL, ControlNet, MadeFor
from ..models.request import MAX_BATCH
from . import sockets


def encode_prompt(clip: Any, text: str, guidance: float) -> list[Any]:
    """Return CONDITIONING of exactly 512 T5 tokens. T5 reads its padding, so it is set here."""
    length = MadeFor.text_tokens
    options = {"t5xxl_min_length": length, "t5xxl_min_padding": 0}
    tokens = clip.tokenize(text, tokenizer_options=options)
    for row in tokens.get("t5xxl", []):
        # A long prompt has no padding, and keeps its end-of-text token.
        del row[length - 1 : -1]
    return clip.encode_from_tokens_scheduled(tokens, add_dict={"guidance": guidance})


class PonderTextEncode(io.ComfyNode):
    """Encodes a prompt to exactly 512 T5 tokens, at PixelPonder's trained guidance."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="PonderTextEncode",
            display_name="Ponder Text Encode",
            category=sockets.CATEGORY,
            description=cls.__doc__,
            inputs=[
                io.Clip.Input("clip", tooltip="FLUX's text encoders."),
                io.String.Input(
                    "text", default="", multiline=True, tooltip="The prompt. Its end may be cut."
                ),
                sockets.number("guidance", MadeFor.guidance, 100, "FLUX's distilled guidance."),
            ],
            outputs=[io.Conditioning.Output()],
        )

    @classmethod
    def execute(cls, clip: Any, text: str, guidance: float) -> io.NodeOutput:
        return io.NodeOutput(encode_prompt(clip, text, guidance))


class PonderEmptyLatent(io.ComfyNode):
    """An empty latent with the control net's trained area, in the first condition's shape."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="PonderEmptyLatent",
            display_name="Ponder Empty Latent",
            category=sockets.CATEGORY,
            description=cls.__doc__,
            inputs=[
                sockets.ControlNetType.Input("control_net", tooltip="It sets the area."),
                sockets.ConditionsType.Input("conditions", tooltip="The first sets the shape."),
                io.Int.Input(
                    "batch_size",
                    default=1,
                    min=1,
                    max=MAX_BATCH,
                    tooltip="How many pictures. At 1, a batch of conditions gives a picture each.",
                ),
            ],
            outputs=[io.Latent.Output()],
        )

    @classmethod
    def execute(
        cls, control_net: ControlNet, conditions: ConditionSet, batch_size: int
    ) -> io.NodeOutput:
        canvas = control_net.config.made_for.canvas(conditions.conditions[0].image.shape[-2:])
        cells = [side // PIXELS_PER_CELL for side in canvas]
        count = picture_count(conditions.batches, batch_size)
        return io.NodeOutput({"samples": torch.zeros(count, HINT_CHANNELS, *cells)})
