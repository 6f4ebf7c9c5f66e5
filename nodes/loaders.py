"""Nodes that load models."""

from typing import Any

from comfy_api.latest import io

from ..files.checkpoints import read_checkpoint
from ..files.folders import DOWNLOAD
from ..models.infinity.schedule import BUDGETS
from ..models.pixelponder.loading import load_control_net
from ..pipelines.backbone import Backbone
from ..pipelines.infinity import InfinityPipeline
from ..pipelines.releases import AUTO, FileResolver
from . import schema
from .host.folders import CONTROL_NETS, TEXT_ENCODERS, TRANSFORMERS, VAES, report_download
from .host.runtime import OPS, precision_named
from .schema import VARModelType


class LoadVARBackbone(io.ComfyNode):
    """Loads an Infinity transformer with its VAE and text encoder."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            schema.choice(
                "transformer",
                TRANSFORMERS.options(),
                "From models/infinity. A (download) entry fetches whatever is missing, "
                "the VAE and text encoder included: about 20 GB for the 2B.",
            ),
            schema.choice(
                "vae",
                [AUTO, *VAES.options()],
                "From models/infinity. auto takes the one that the transformer needs.",
            ),
            schema.choice(
                "text_encoder",
                [AUTO, *TEXT_ENCODERS.options()],
                "A T5 folder in models/text_encoders. The releases use flan-t5-xl.",
            ),
            schema.precision_input(int8=True),
            schema.choice(
                "budget",
                [AUTO, *BUDGETS],
                "The pixels that the model was trained at, not the output size. auto "
                "reads it from the file's metadata or the release's name.",
            ),
        ]
        outputs = [VARModelType.Output(display_name="model")]
        return schema.node(cls, "Load VAR Backbone (Infinity)", inputs, outputs)

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> str:
        return VAES.stamp() + TRANSFORMERS.stamp(inputs.get("transformer")) + TEXT_ENCODERS.stamp()

    @classmethod
    def execute(
        cls, transformer: str, vae: str, text_encoder: str, precision: str, budget: str
    ) -> io.NodeOutput:
        resolver = FileResolver(
            VAES.models, TEXT_ENCODERS.models, transformer.endswith(DOWNLOAD), report_download
        )
        files = resolver.files(
            TRANSFORMERS.find(transformer),
            None if vae == AUTO else VAES.find(vae),
            None if text_encoder == AUTO else TEXT_ENCODERS.find(text_encoder),
            budget,
        )
        return io.NodeOutput(
            InfinityPipeline(
                Backbone.load(files, precision_named(precision, files.transformer_bytes), OPS)
            )
        )


class LoadPonderControlNet(io.ComfyNode):
    """Loads a PixelPonder control net."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            schema.choice(
                "control_net",
                CONTROL_NETS.options(),
                "From models/pixelponder. The released file is for non-commercial use.",
            ),
            schema.precision_input(),
        ]
        outputs = [schema.ControlNetType.Output(display_name="control_net")]
        return schema.node(cls, "Load Ponder Control Net", inputs, outputs)

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> str:
        return CONTROL_NETS.stamp(inputs.get("control_net"))

    @classmethod
    def execute(cls, control_net: str, precision: str) -> io.NodeOutput:
        checkpoint = read_checkpoint(CONTROL_NETS.path(control_net))
        return io.NodeOutput(load_control_net(checkpoint, precision_named(precision), OPS))
