"""`ponderweaver generate`: VAR generation with no server."""

import argparse
from pathlib import Path
from typing import Any

from PIL import Image

from ..conditions.kinds import KINDS, parse_kind
from ..conditions.maps import INVERSIONS, logger
from ..files.export import export_image, holds_alpha, holds_profile, read_metadata
from ..files.paths import user_path
from ..models.precision import PRECISIONS
from ..pipelines.control import Control
from ..pipelines.infinity import InfinityPipeline
from ..pipelines.releases import find_adapter
from ..pipelines.request import PER_SCALE, Request, parse_per_scale
from ..pipelines.source import Source
from ..pipelines.speed import SPEEDS
from ..pipelines.style import Style
from . import options as shared

SOURCE_SETTINGS = {
    "strength": "with no mask or source prompt: the share of scales to generate anew",
    "mask_strength": "how much changes inside the mask",
    "prompt_strength": "how readily a prompt edit departs from the source",
    "grow": "pixels to widen the mask by",
    "feather": "pixels to fade it out over",
    "context": "pixels that the model sees around a masked region; 0 is a quarter of its size",
}


def _control(text: str) -> tuple[str, Path]:
    kind, _, file = text.partition("=")
    if not kind or not file:
        raise argparse.ArgumentTypeError(f"want KIND=FILE, with a KIND such as {', '.join(KINDS)}")
    try:
        return parse_kind(kind), user_path(file)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_commands(commands: Any) -> None:
    """Add `generate` to a parser's commands."""
    parser = commands.add_parser("generate", help="generate images with a VAR model")
    parser.set_defaults(run=run)
    shared.add_model_options(parser)
    add = parser.add_argument
    add("--prompt", required=True)
    add(
        "--out",
        required=True,
        type=user_path,
        help="an image file; a batch is numbered from NAME_0",
    )
    add("--negative", default="")
    add("--seed", type=int, default=0)
    add("--control", type=_control, action="append", default=[], metavar="KIND=FILE", help="a map")
    add(
        "--control-from",
        type=_control,
        action="append",
        default=[],
        metavar="KIND=FILE",
        help="a photograph, whose map is made at the model's size, as in training",
    )
    add("--invert", choices=INVERSIONS, default="auto", help="maps' dark and light; auto: drawings")
    add("--depth-model", help="for --control-from depth: a Depth Anything folder, or 'demo'")
    shared.add_adapter_option(parser)
    add("--control-strength", type=float, default=Control.strength)
    add("--source", type=user_path, help="an image to vary or edit")
    add("--mask", type=user_path, help="what to change: white, or painted in the mask editor")
    add("--source-prompt", default="", help="describes the source, for a prompt edit")
    for name, meaning in SOURCE_SETTINGS.items():
        flag, default = "--" + name.replace("_", "-"), getattr(Source, name)
        add(flag, type=type(default), default=default, help=f"{meaning} (default {default})")
    add(
        "--style",
        type=user_path,
        help="a reference image, whose colours and look the output takes",
    )
    add("--style-strength", type=float, default=Style.strength, help="0 is off (default 1)")
    add("--free-layout", action="store_true", help="let a style move outlines, as published")
    add("--width", type=int, default=0, help="default: the source's or a map's; not with --mask")
    add("--height", type=int, default=0)
    add("--batch", type=int, default=1)
    for name in PER_SCALE:
        flag, default = "--" + name.replace("_", "-"), getattr(Request, name)
        add(
            flag,
            default=str(default),
            help=f"one number, or several to spread over the scales (default {default})",
        )
    add("--top-p", type=float, default=Request.top_p)
    add("--speed", choices=list(SPEEDS), default=Request.speed)
    add("--precision", choices=PRECISIONS, default="auto")
    add("--device", help="default: the best one")


def _targets(options: argparse.Namespace) -> list[Path]:
    out: Path = options.out
    if Image.registered_extensions().get(out.suffix.lower()) not in Image.SAVE:
        raise ValueError(f"Cannot write an image named {out.name}. End it in .png, .jpg or .webp.")
    numbered = [out.with_stem(f"{out.stem}_{index}") for index in range(options.batch)]
    targets = numbered if options.batch > 1 else [out]
    maps = (file for _, file in options.control + options.control_from)
    for given in filter(None, (options.source, options.mask, options.style, *maps)):
        if not given.is_file():
            raise ValueError(f"There is no file {given}.")
        if any(target.resolve() == given.resolve() for target in targets):
            raise ValueError(f"--out would overwrite the input {given}. Choose another name.")
    return targets


def run(options: argparse.Namespace) -> None:
    """Generate and write the images."""
    plain = ("prompt", "negative", "width", "height", "batch", "seed", "top_p", "speed")
    settings = {name: getattr(options, name) for name in plain}
    settings |= {name: parse_per_scale(getattr(options, name), name) for name in PER_SCALE}
    targets, hints = _targets(options), options.control + options.control_from
    Request(**settings)  # Refuses bad settings before the models load.
    if options.adapter and not hints:
        raise ValueError("--adapter needs a map to read: add --control KIND=FILE.")
    if not options.source and (options.mask or options.source_prompt):
        raise ValueError("--mask and --source-prompt need --source.")
    if not options.style and (options.style_strength != Style.strength or options.free_layout):
        raise ValueError("--style-strength and --free-layout need --style.")
    if not options.source:
        unused = {name: getattr(Source, name) for name in SOURCE_SETTINGS}
        shared.warn_if_given(options, unused, "there is no --source")
    if not hints:
        unused = {"control_strength": Control.strength, "invert": "auto", "depth_model": None}
        shared.warn_if_given(options, unused, "there is no --control")

    files, depth = shared.model_files(options), shared.load_depth(options)
    adapters = [find_adapter(kind, options.adapter, files.transformer) for kind, _ in hints]
    pipeline = InfinityPipeline.load(files, precision=options.precision, device=options.device)
    for index, (adapter, (kind, file)) in enumerate(zip(adapters, hints, strict=True)):
        make = depth if kind == "depth" and depth else True
        pipeline = pipeline.with_adapter(
            adapter,
            file,
            kind=kind,
            strength=options.control_strength,
            invert=options.invert,
            preprocess=index >= len(options.control) and make,
        )
    metadata: dict[str, Any] = {}
    if options.source:
        edit = {name: getattr(options, name) for name in ("mask", *SOURCE_SETTINGS)}
        pipeline = pipeline.with_source(options.source, prompt=options.source_prompt, **edit)
        metadata = read_metadata(options.source)
    if options.style:
        pipeline = pipeline.with_style(
            options.style, strength=options.style_strength, keep_layout=not options.free_layout
        )
    images = pipeline(**settings).tensors
    if images.shape[1] > 3 and not holds_alpha(options.out):
        logger.warning("%s cannot hold the source's transparency, which turns black.", options.out)
    if "icc_profile" in metadata and not holds_profile(options.out):
        logger.warning("%s cannot hold the source's colour profile. PNG can.", options.out)
    for image, target in zip(images, targets, strict=True):
        export_image(target, image, metadata)
        print(target)
