"""Nodes that need no download: the demo FLUX as stock types, and scenes to follow."""

import comfy.latent_formats
import comfy.model_management as management
import comfy.model_patcher
import comfy.sd
from comfy_api.latest import io

from .. import demo
from ..demo.scenes import FIRST_UNSEEN, draw_scene
from ..files.checkpoints import read_checkpoint
from . import schema
from .host import tensors
from .host.demo_models import DemoCLIP, DemoVAE
from .host.flux import demo_flux, demo_union


class LoadDemoFlux(io.ComfyNode):
    """Loads the miniature FLUX that ships with the pack. It knows simple shapes, at 128 pixels."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        outputs = [io.Model.Output(), io.Clip.Output(), io.Vae.Output()]
        return schema.node(cls, "Load Demo FLUX", [], outputs)

    @classmethod
    def execute(cls) -> io.NodeOutput:
        checkpoint = read_checkpoint(demo.FOLDER / demo.FLUX)
        model = demo_flux(checkpoint.settings["shape"], checkpoint.tensors)
        devices = management.get_torch_device(), management.unet_offload_device()
        return io.NodeOutput(
            comfy.model_patcher.ModelPatcher(model, *devices), DemoCLIP(), DemoVAE()
        )


class LoadDemoControlNet(io.ComfyNode):
    """Loads a miniature union ControlNet for the demo FLUX: for canny, depth, soft edges, pose."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema.node(cls, "Load Demo ControlNet", [], [io.ControlNet.Output()])

    @classmethod
    def execute(cls) -> io.NodeOutput:
        checkpoint = read_checkpoint(demo.FOLDER / demo.UNION)
        return io.NodeOutput(demo_union(checkpoint.settings["shape"], checkpoint.tensors))


class DrawDemoScene(io.ComfyNode):
    """Draws a scene of the kind that the demo models know, but never one that they trained on."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [schema.count("scene", 0, 0, 1 << 30, "Which scene.")]
        outputs = [
            io.Image.Output("image", display_name="image", tooltip="The scene, at 128 pixels."),
            io.Image.Output(
                "depth", display_name="depth", tooltip="Its true depth. Near is bright."
            ),
            io.Image.Output("pose", display_name="pose", tooltip="Blank if there is no person."),
            io.Mask.Output("subject", display_name="subject", tooltip="The front object."),
            io.String.Output("caption", display_name="caption", tooltip="A prompt for it."),
        ]
        return schema.node(cls, "Draw Demo Scene", inputs, outputs)

    @classmethod
    def execute(cls, scene: int) -> io.NodeOutput:
        drawn = draw_scene(FIRST_UNSEEN + scene)
        maps = map(tensors.to_image, (drawn.image, drawn.depth, drawn.pose))
        return io.NodeOutput(*maps, drawn.subject[None].float(), drawn.caption)
