"""Control net files: the released checkpoint, and the ones that PonderWeaver trains."""

import re
from dataclasses import asdict
from pathlib import Path

import torch

from ..checkpoints import Checkpoint, load_module, write_checkpoint
from ..host import STANDALONE, Host
from ..library import Download
from ..precision import FULL, Precision
from .control_net import ControlNet, ControlNetConfig, MadeFor

FORMAT = "PixelPonder control net"
VERSION = 1
RELEASE = Download("chfyfr/PixelPonder", "pixelponder-fp32.bin")

_NAMES = (
    (r"^hint_in", "input_hint_block_list_moe"),
    (r"^hint_shared", "input_hint_block_share"),
    (r"^latent_in", "img_in"),
    (r"^composed_in", "pos_embed_input"),
    (r"^text_in", "txt_in"),
    (r"^pooled_in", "vector_in"),
    (r"^(time|guidance|vector)_in\.0", r"\1_in.in_layer"),
    (r"^(time|guidance|vector)_in\.2", r"\1_in.out_layer"),
    (r"\.image\.", ".img_"),
    (r"\.text\.", ".txt_"),
    (r"_modulation", "_mod.lin"),
    (r"_qkv", "_attn.qkv"),
    (r"_norms", "_attn.norms"),
    (r"(img|txt)_out", r"\1_attn.proj"),
    (r"_expand", "_mlp.0"),
    (r"_contract", "_mlp.2"),
    (r"\.modulation", ".modulation.lin"),
    (r"\.expand", ".linear1"),
    (r"\.contract", ".linear2"),
    (r"norms\.(query|key)", r"norm.\1_norm.scale"),
)


def control_net_key(key: str) -> str:
    """Return the file's name for one of the control net's keys. They follow FLUX's names."""
    for pattern, name in _NAMES:
        key = re.sub(pattern, name, key)
    return key


def _config(checkpoint: Checkpoint) -> ControlNetConfig:
    if checkpoint.settings:
        checkpoint.require_format(FORMAT, VERSION)
        stored = checkpoint.settings["config"]
        typed = {"kinds": tuple(stored["kinds"]), "made_for": MadeFor(**stored["made_for"])}
        return ControlNetConfig(**stored | typed)
    return ControlNetConfig(
        width=len(checkpoint.tensor("pos_embed_input.weight", 2)),
        head_size=len(checkpoint.tensor("double_blocks.0.img_attn.norm.query_norm.scale", 1)),
        hidden=len(checkpoint.tensor("double_blocks.0.img_mlp.0.weight", 2)),
        context_width=checkpoint.tensor("txt_in.weight", 2).shape[1],
        pooled_width=checkpoint.tensor("vector_in.in_layer.weight", 2).shape[1],
    )


def load_control_net(
    checkpoint: Checkpoint, precision: Precision = FULL, host: Host = STANDALONE
) -> ControlNet:
    """Return a file's control net. The released selector and last two blocks are never read."""
    config = _config(checkpoint)

    def storage(key: str) -> torch.dtype:
        large = re.fullmatch(r"(double|single)_blocks.*weight", key)
        return precision.storage if large else precision.wide

    return load_module(
        lambda layers: ControlNet(config, precision.wide, layers),
        checkpoint,
        control_net_key,
        storage,
        host,
    )


def save_control_net(path: Path, net: ControlNet, dtype: torch.dtype = torch.bfloat16) -> None:
    """Write a control net with all that loading it needs."""
    tensors = {control_net_key(key): x.to(dtype) for key, x in net.state_dict().items()}
    settings = {"format": FORMAT, "version": VERSION, "config": asdict(net.config)}
    write_checkpoint(path, tensors, settings)
