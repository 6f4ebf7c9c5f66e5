"""Loading Infinity's transformer and VAE, sized from their tensors' shapes."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from ...files.checkpoints import Checkpoint, ModelFileError
from ..loading import load_module
from ..ops import TORCH_OPS, Ops
from ..precision import FULL, Precision
from .transformer import Infinity, InfinityConfig
from .vae import VAE, VAEConfig

# Cross-attention is a seventh of the products, but would be a third of the quantising kernels.
INT8_WEIGHTS = r"blocks\.\d+\.(sa|ffn)\..*weight"


def transformer_key(key: str, blocks: Sequence[str]) -> str:
    """Return the published name of one of the transformer's keys, given each block's prefix."""
    return re.sub(r"^blocks\.(\d+)", lambda found: blocks[int(found[1])], key).replace(
        "params.", ""
    )


def vae_key(key: str) -> str:
    """Return the published name of one of the VAE's keys. Each layer has a wrapper there."""
    layer, _, leaf = key.rpartition(".")
    return f"{layer}.{'norm' if '.norm' in layer else 'conv'}.{leaf}"


def _block_prefixes(checkpoint: Checkpoint) -> list[str]:
    per_chunk = checkpoint.count(r"block_chunks\.\d+\.module\.(\d+)")
    if not per_chunk:
        return [f"blocks.{block}" for block in range(checkpoint.count(r"blocks\.(\d+)") or 1)]
    chunks = range(checkpoint.count(r"block_chunks\.(\d+)"))
    return [f"block_chunks.{c}.module.{block}" for c in chunks for block in range(per_chunk)]


def transformer_config(checkpoint: Checkpoint) -> InfinityConfig:
    """Return the shape of the transformer that a checkpoint holds."""
    blocks = _block_prefixes(checkpoint)
    width, bits = checkpoint.tensor("word_embed.weight", 2).shape
    text_rows, text_width = checkpoint.tensor("cfg_uncond", 2).shape
    return InfinityConfig(
        depth=len(blocks),
        width=width,
        heads=checkpoint.tensor(f"{blocks[0]}.sa.scale_mul_1H11", 4).shape[1],
        hidden=len(checkpoint.tensor(f"{blocks[0]}.ffn.fc1.weight", 2)),
        bits=bits,
        text_width=text_width,
        pool_heads=checkpoint.tensor("text_proj_for_sos.ca.mat_q", 3).shape[1],
        text_rows=text_rows,
        levels=len(checkpoint.tensor("lvl_embed.weight", 2)),
    )


def load_transformer(
    checkpoint: Checkpoint, precision: Precision = FULL, ops: Ops = TORCH_OPS
) -> Infinity:
    """Return the transformer that a checkpoint holds."""
    blocks, config = _block_prefixes(checkpoint), transformer_config(checkpoint)

    def storage(key: str) -> torch.dtype:
        if re.search(r"params|_norm|_embed|ada_lin|^head", key):
            return torch.float32
        large = r"blocks.*weight" if precision.storage.is_floating_point else INT8_WEIGHTS
        return precision.storage if re.fullmatch(large, key) else precision.compute

    return load_module(
        lambda layers: Infinity(config, precision.compute, layers),
        checkpoint,
        lambda key: transformer_key(key, blocks),
        storage,
        ops,
    )


def load_vae(checkpoint: Checkpoint, precision: Precision = FULL, ops: Ops = TORCH_OPS) -> VAE:
    """Return the VAE that a checkpoint holds."""

    def file_key(key: str) -> str:
        return key if key in checkpoint.tensors else vae_key(key)

    channels = checkpoint.tensor(file_key("decoder.conv_in.weight"), 4).shape[1]
    levels = range(checkpoint.count(r"(?:encoder\.down|decoder\.up)\.(\d+)") or 1)
    convolutions = (file_key(f"decoder.up.{level}.block.0.conv1.weight") for level in levels)
    config = VAEConfig(
        channels,
        widths=tuple(len(checkpoint.tensor(key, 4)) for key in convolutions),
        blocks=tuple(
            max(
                checkpoint.count(rf"encoder\.down\.{level}\.block\.(\d+)"),
                checkpoint.count(rf"decoder\.up\.{level}\.block\.(\d+)") - 1,
            )
            for level in levels
        ),
    )
    config = replace(config, groups=checkpoint.settings.get("norm_groups", config.groups))
    dtype = precision.wide
    # Channels-last copies the kernels anyway, and the biases alone would keep the file mapped.
    build = partial(VAE, config, dtype)
    vae = load_module(build, checkpoint, file_key, lambda _: dtype, ops, copy=True)
    for level in vae.decoder.up[1:]:
        level["upsample"] = level["upsample"].transposed(ops)
    return vae.to(memory_format=torch.channels_last)


def token_patch(transformer: Infinity, vae: VAE, names: tuple[str, str]) -> int:
    """Return how many latent cells lie along a token's side, or refuse a pair that cannot fit."""
    for patch in (1, 2):
        if transformer.config.bits == vae.config.channels * patch**2:
            return patch
    raise ModelFileError(
        f"{names[0]} predicts {transformer.config.bits} bits per token, which does not fit the "
        f"{vae.config.channels} channels of {names[1]}. Choose the VAE that it was trained with."
    )
