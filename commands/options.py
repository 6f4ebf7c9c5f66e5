"""Options that several commands share, and what they load."""

import argparse
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .. import demo
from ..conditions.maps import logger
from ..files.paths import user_path
from ..models.depth import DepthEstimator
from ..models.infinity.schedule import BUDGETS
from ..nodes.host.standalone import use_comfyui
from ..pipelines.backbone import BackboneFiles
from ..pipelines.infinity import backbone_files
from ..pipelines.preprocess import load_depth_model
from ..pipelines.releases import AUTO

if TYPE_CHECKING:
    from ..training.pixelponder.flow import FluxParts

METHODS = ("scaleweaver", "pixelponder")


def warn_if_given(options: argparse.Namespace, defaults: Mapping[str, Any], reason: str) -> None:
    """Report each of some options that is off its default, and has no effect."""
    for name, default in defaults.items():
        if getattr(options, name) != default:
            logger.warning("The setting %s is ignored: %s.", name, reason)


def add_model_options(parser: argparse.ArgumentParser, required: bool = True) -> None:
    """Add the options that name a backbone's files."""
    add = parser.add_argument
    add("--model", required=required, help=f"'{demo.NAME}', or the backbone's file or shard folder")
    add("--vae", type=user_path, help="default: found beside the model")
    add(
        "--text-encoder",
        type=user_path,
        action="append",
        default=[],
        help="default: found likewise",
    )
    add("--download", action="store_true", help="fetch the released files that are missing")
    add("--budget", choices=[AUTO, *BUDGETS], default=AUTO, help="pixels it was trained at")


def add_adapter_option(parser: argparse.ArgumentParser) -> None:
    """Add the option that names adapters' files."""
    about = "default: found near the model"
    parser.add_argument("--adapter", type=user_path, action="append", default=[], help=about)


def add_data_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that training and evaluation share."""
    add_model_options(parser)
    add = parser.add_argument
    add("--method", choices=METHODS, default=METHODS[0])
    add("--data", required=True, type=user_path, help="a folder, a table, COCO captions or prompts")
    add("--kinds", required=True, help="the conditions, such as canny or canny,depth")
    add("--depth-model", help=f"a Depth Anything folder, or '{demo.NAME}'")
    add(
        "--comfyui", type=user_path, help="pixelponder: the ComfyUI checkout whose FLUX is borrowed"
    )
    add("--low-memory", action="store_true", help="keep the backbone in fp8, for 12 GB GPUs")


def model_files(options: argparse.Namespace) -> BackboneFiles:
    """Return the files of the Infinity that the options name."""
    encoder = next(iter(options.text_encoder), None)
    return backbone_files(options.model, options.vae, encoder, options.budget, options.download)


def load_flux(options: argparse.Namespace) -> "FluxParts":
    """Return the FLUX that the options name."""
    use_comfyui(options.comfyui)
    from ..nodes.host.flux_parts import flux_parts_from_files

    file = demo.resolve(options.model, demo.FLUX)
    return flux_parts_from_files(file, options.text_encoder, options.vae, options.low_memory)


def load_depth(options: argparse.Namespace) -> DepthEstimator | None:
    """Return the depth model that the options name, if any."""
    return load_depth_model(options.depth_model) if options.depth_model else None
