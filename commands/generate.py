"""`ponderweaver generate`: VAR generation with no server."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from ..models import demo
from ..models.checkpoints import read_checkpoint
from ..models.conditions import KINDS
from ..models.files import read_picture, to_pillow
from ..models.generation import VARModel, generate
from ..models.host import Runtime
from ..models.infinity.backbone import Backbone
from ..models.infinity.releases import AUTO, Companions
from ..models.infinity.schedule import BUDGETS
from ..models.infinity.source import Source
from ..models.infinity.speed import SPEEDS
from ..models.library import Shelf
from ..models.precision import PRECISIONS, Precision
from ..models.request import Request, parse_per_scale
from ..models.scaleweaver.adapter import FORMAT, adapter_config, load_adapter
from ..models.scaleweaver.control import Control

PER_SCALE = ("text_guidance", "image_guidance", "temperature")


def _control(text: str) -> tuple[str, Path]:
    kind, _, file = text.partition("=")
    if kind.strip().lower() not in KINDS or not file:
        raise argparse.ArgumentTypeError(f"want KIND=FILE, with KIND one of {', '.join(KINDS)}")
    return kind.strip().lower(), Path(file).expanduser()


def add_commands(commands: Any) -> None:
    """Add `generate` to a parser's commands."""
    parser = commands.add_parser("generate", help="generate pictures with a VAR model")
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("--model", required=True, help=f"'{demo.NAME}', or a transformer's file or shard folder")
    add("--prompt", required=True)
    add("--out", required=True, type=Path, help="a picture file; a batch is numbered from NAME_0")
    add("--negative", default="")
    add("--seed", type=int, default=0)
    add("--control", type=_control, action="append", default=[], metavar="KIND=FILE", help="a map")
    add("--adapter", type=Path, action="append", default=[], help="default: found near the model")
    add("--control-strength", type=float, default=1.0)
    add("--source", type=Path, help="a picture to vary or edit")
    add("--mask", type=Path, help="white where the source is to be redrawn")
    add("--strength", type=float, default=Source.strength, help="share of the source to redraw")
    add("--source-prompt", default="", help="describes the source, for a prompt edit")
    add("--width", type=int, default=0, help="default: follows the source or the first map")
    add("--height", type=int, default=0)
    add("--batch", type=int, default=1)
    for name in PER_SCALE:
        flag, default = "--" + name.replace("_", "-"), getattr(Request, name)
        add(flag, default=str(default), help=f"one number, or one per scale (default {default})")
    add("--top-p", type=float, default=Request.top_p)
    add("--speed", choices=list(SPEEDS), default=Request.speed)
    add("--vae", type=Path, help="default: found beside the model")
    add("--text-encoder", type=Path, help="a T5 folder; default: found beside the model")
    add("--download", action="store_true", help="fetch a released VAE or text encoder if missing")
    add("--budget", choices=[AUTO, *BUDGETS], default=AUTO, help="pixels it was trained at")
    add("--precision", choices=PRECISIONS, default="auto")
    add("--device", help="default: the best one")


def best_device(name: str | None = None) -> tuple[torch.device, torch.dtype]:
    """Return a device, by default the accelerator, and the type that it computes best in."""
    try:
        device = torch.device(name or torch.accelerator.current_accelerator(True) or "cpu")
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"Cannot use the device {name}: {error}") from error
    if device.type != "cuda":
        return device, torch.float32
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return device, torch.bfloat16 if native else torch.float16


def _adapter_file(kind: str, named: list[Path], folder: Path) -> Path:
    """Return the one adapter of a kind, among those named or else those near the model."""
    nearby = Shelf([folder, folder.parent / "scaleweaver"], suffixes=(".safetensors",))
    found = []
    for path in named or nearby.entries().values():
        checkpoint = read_checkpoint(path)
        is_adapter = named or checkpoint.settings.get("format") == FORMAT
        if is_adapter and adapter_config(checkpoint).kind == kind:
            found.append(path)
    if len(found) != 1:
        raise ValueError(f"Found {len(found)} {kind} adapters. Name exactly one with --adapter.")
    return found[0]


def _source(options: argparse.Namespace) -> Source | None:
    if options.source is None:
        if options.mask or options.source_prompt:
            raise ValueError("--mask and --source-prompt need --source.")
        return None
    mask = read_picture(options.mask).amax(1, keepdim=True) if options.mask else None
    return Source(read_picture(options.source), options.strength, mask, options.source_prompt)


def _targets(options: argparse.Namespace) -> list[Path]:
    out: Path = options.out
    if Image.registered_extensions().get(out.suffix.lower()) not in Image.SAVE:
        raise ValueError(f"Cannot write a picture named {out.name}. End it in .png, .jpg or .webp.")
    numbered = [out.with_stem(f"{out.stem}_{index}") for index in range(options.batch)]
    targets = numbered if options.batch > 1 else [out]
    for given in filter(None, (options.source, options.mask, *(f for _, f in options.control))):
        if any(target.resolve() == given.resolve() for target in targets):
            raise ValueError(f"--out would overwrite the input {given}. Choose another name.")
    return targets


def run(options: argparse.Namespace) -> None:
    """Generate and write the pictures."""
    plain = ("prompt", "negative", "width", "height", "batch", "seed", "top_p", "speed")
    settings = {name: getattr(options, name) for name in plain}
    settings |= {name: parse_per_scale(getattr(options, name), name) for name in PER_SCALE}
    request, targets, source = Request(**settings), _targets(options), _source(options)
    hints = [(kind, read_picture(file)) for kind, file in options.control]
    if options.adapter and not hints:
        raise ValueError("--adapter needs a map to read: add --control KIND=FILE.")

    path = demo.FOLDER / demo.TRANSFORMER if options.model == demo.NAME else Path(options.model)
    folder = path.absolute().parent
    companions = Companions.around(folder, options.download)
    files = companions.files(path, options.vae, options.text_encoder, options.budget)
    device, best = best_device(options.device)
    backbone = Backbone.load(files, Precision.named(options.precision, best))
    load = partial(load_adapter, backbone=backbone.transformer)
    controls = tuple(
        Control(
            load(read_checkpoint(_adapter_file(kind, options.adapter, folder))),
            hint,
            options.control_strength,
        )
        for kind, hint in hints
    )
    result = generate(VARModel(backbone, controls, source), request, Runtime(device))
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for picture, target in zip(result.pictures, targets, strict=True):
        to_pillow(picture).save(target)
        print(target)
