"""Control net files: the released checkpoint, and the ones that PonderWeaver trains."""

import re
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from ...files.checkpoints import Checkpoint, write_checkpoint
from ...files.folders import Download
from ..loading import load_module
from ..ops import TORCH_OPS, Ops
from ..precision import FULL, Precision
from .control_net import ControlNet, ControlNetConfig, SamplingDefaults

FORMAT = "PixelPonder control net"
VERSION = 1
RELEASE = Download("chfyfr/PixelPonder", "pixelponder-fp32.bin", size="about 10.45 GB")


def read_config(checkpoint: Checkpoint) -> ControlNetConfig:
    """Return the shape of a file's control net."""
    if checkpoint.settings:
        checkpoint.require_format(FORMAT, VERSION)
        stored = checkpoint.settings["config"]
        typed = {
            "kinds": tuple(stored["kinds"]),
            "made_for": SamplingDefaults(**stored["made_for"]),
        }
        return ControlNetConfig(**stored | typed)
    return ControlNetConfig(
        width=len(checkpoint.tensor("pos_embed_input.weight", 2)),
        head_size=len(checkpoint.tensor("double_blocks.0.img_attn.norm.query_norm.scale", 1)),
        hidden=len(checkpoint.tensor("double_blocks.0.img_mlp.0.weight", 2)),
        context_width=checkpoint.tensor("txt_in.weight", 2).shape[1],
        pooled_width=checkpoint.tensor("vector_in.in_layer.weight", 2).shape[1],
    )


def load_control_net(
    checkpoint: Checkpoint, precision: Precision = FULL, ops: Ops = TORCH_OPS
) -> ControlNet:
    """Return a file's control net. The released selector and last two blocks are never read."""
    config = read_config(checkpoint)

    def storage(key: str) -> torch.dtype:
        large = re.fullmatch(r"(double|single)_blocks.*weight", key)
        return precision.storage if large and precision.storage != torch.int8 else precision.wide

    return load_module(
        lambda layers: ControlNet(config, precision.wide, layers),
        checkpoint,
        str,
        storage,
        ops,
    )


def write_control_net(
    path: Path, config: ControlNetConfig, tensors: dict[str, Tensor], run: str = ""
) -> None:
    """Write a control net with all that loading it needs. `run` identifies its training run."""
    settings = {"format": FORMAT, "version": VERSION, "config": asdict(config), "run": run}
    write_checkpoint(path, tensors, settings)


def save_control_net(
    path: Path, net: ControlNet, dtype: torch.dtype = torch.bfloat16, run: str = ""
) -> None:
    """Write a control net's own tensors."""
    write_control_net(path, net.config, {k: x.to(dtype) for k, x in net.state_dict().items()}, run)
