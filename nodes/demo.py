"""Nodes that need no download: the demo FLUX as stock types, and scenes to follow."""

import copy
from typing import Any

import comfy.latent_formats
import comfy.model_management as management
import comfy.model_patcher
import comfy.sd
import torch
from comfy_api.latest import io
from torch import Tensor

from ..models import demo
from ..models.checkpoints import read_checkpoint
from ..models.infinity.loading import load_vae
from ..models.infinity.text import TextEncoder
from ..models.ponder.miniature import LATENT_GAIN, flux_prompts
from ..training.demo.scenes import FIRST_UNSEEN, draw_scene
from . import sockets
from .flux import build_flux


class DemoCLIP(comfy.sd.CLIP):
    """The demo FLUX's text encoder, for the stock text nodes. It runs on the CPU."""

    def __init__(self) -> None:
        super().__init__(no_init=True)
        self.text = TextEncoder.load(demo.FOLDER / demo.FLUX_TEXT_ENCODER, torch.float32)

    def clone(self, *_: Any, **__: Any) -> "DemoCLIP":
        return copy.copy(self)

    def get_ram_usage(self) -> int:
        return management.module_size(self.text)

    def tokenize(self, text: str, *_: Any, **__: Any) -> dict[str, str]:
        return {"text": text}

    def encode_from_tokens_scheduled(
        self, tokens: dict[str, str], add_dict: dict[str, Any] | None = None, **_: Any
    ) -> list[Any]:
        context, pooled = flux_prompts(self.text, [tokens["text"]])
        return [[context, {"pooled_output": pooled} | (add_dict or {})]]


class DemoVAE(comfy.sd.VAE):
    """The demo VAE, with latents scaled as FLUX's are, for the stock nodes. It runs on the CPU."""

    def __init__(self) -> None:
        self.first_stage_model = load_vae(read_checkpoint(demo.FOLDER / demo.VAE))
        self.downscale_ratio = self.upscale_ratio = self.first_stage_model.config.stride
        self.latent_channels, self.latent_dim = self.first_stage_model.config.channels, 2
        self.format = comfy.latent_formats.Flux()
        self.size = None

    def encode(self, pixel_samples: Tensor) -> Tensor:
        latent = self.first_stage_model.encode(sockets.from_image(pixel_samples))
        return self.format.process_out(LATENT_GAIN * latent)

    def decode(self, samples_in: Tensor) -> Tensor:
        latent = self.format.process_in(samples_in.cpu()) / LATENT_GAIN
        return sockets.to_image(self.first_stage_model.decode(latent))


class LoadDemoFlux(io.ComfyNode):
    """Loads the miniature FLUX that ships with the pack. It draws simple shapes at 128 pixels."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="LoadDemoFlux",
            display_name="Load Demo FLUX",
            category=sockets.CATEGORY,
            description=cls.__doc__,
            inputs=[],
            outputs=[io.Model.Output(), io.Clip.Output(), io.Vae.Output()],
        )

    @classmethod
    def execute(cls) -> io.NodeOutput:
        checkpoint = read_checkpoint(demo.FOLDER / demo.FLUX)
        model = build_flux(checkpoint.settings["shape"], torch.float32)
        model.load_model_weights(dict(checkpoint.tensors))
        devices = management.get_torch_device(), management.unet_offload_device()
        return io.NodeOutput(
            comfy.model_patcher.ModelPatcher(model, *devices), DemoCLIP(), DemoVAE()
        )


class DrawDemoScene(io.ComfyNode):
    """Draws a scene of the kind that the demo models know, but never one that they trained on."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DrawDemoScene",
            display_name="Draw Demo Scene",
            category=sockets.CATEGORY,
            description=cls.__doc__,
            inputs=[io.Int.Input("scene", default=0, min=0, max=1 << 30, tooltip="Which scene.")],
            outputs=[
                io.Image.Output("picture", display_name="picture"),
                io.Image.Output("depth", display_name="depth"),
                io.Image.Output(
                    "pose", display_name="pose", tooltip="Blank if there is no person."
                ),
                io.Mask.Output("subject", display_name="subject", tooltip="The front object."),
                io.String.Output("caption", display_name="caption"),
            ],
        )

    @classmethod
    def execute(cls, scene: int) -> io.NodeOutput:
        drawn = draw_scene(FIRST_UNSEEN + scene)
        maps = map(sockets.to_image, (drawn.picture, drawn.depth, drawn.pose))
        return io.NodeOutput(*maps, drawn.subject[None].float(), drawn.caption)
