"""`ponderweaver verify`: checks model files here, and prints a report fit for a bug ticket."""

import argparse
import platform
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from ..conditions.measures import psnr
from ..conditions.sets import Condition, ConditionSet
from ..demo.scenes import FIRST_UNSEEN, draw_scene
from ..files.checkpoints import Checkpoint, read_checkpoint
from ..files.images import write_image
from ..files.paths import user_path
from ..kernels.bits import log_odds
from ..models.pixelponder.control_net import LATENT_CHANNELS
from ..models.pixelponder.loading import load_control_net
from ..models.pixelponder.residuals import Step
from ..models.precision import PRECISIONS, Precision, best_type
from ..pipelines.control_net_runner import ControlNetRunner
from ..pipelines.infinity import InfinityPipeline
from ..pipelines.runtime import Runtime, choose_device
from ..training.scaleweaver.loss import teacher_forced_logits
from . import options as shared
from .speed_report import print_speeds

PACKAGES = ("torch", "transformers", "safetensors", "triton", "comfy-kitchen")
# A working VAE is far above the first. A transformer that fits its VAE beats chance by the second.
MIN_PSNR, MIN_BIT_ACCURACY = 20, 0.55

# Whether a check passed, and what it found.
Finding = tuple[bool, str]


def add_commands(commands: Any) -> None:
    """Add `verify` to a parser's commands."""
    parser = commands.add_parser("verify", help="check model files, and print a report")
    parser.set_defaults(run=run)
    shared.add_model_options(parser, required=False)
    parser.add_argument("--control-net", type=user_path, help="a PixelPonder checkpoint")
    parser.add_argument("--precision", choices=PRECISIONS, default="auto")
    parser.add_argument(
        "--out", type=user_path, help="a PNG: test scene, its round trip, a generation"
    )
    parser.add_argument("--speed", action="store_true", help="also time each preset and precision")


def _infinity(options: argparse.Namespace, runtime: Runtime) -> Iterator[Finding]:
    files = shared.model_files(options)
    backbone = InfinityPipeline.load(files, precision=options.precision).backbone
    names = ", ".join(path.name for path in files[:3])
    yield True, f"every tensor is there, in the right shape: {names}"
    yield (
        True,
        f"budget {files.budget}, {backbone.transformer.dtype}, {backbone.transformer.config}",
    )

    quantiser = backbone.quantiser((1, 1))
    scene = draw_scene(FIRST_UNSEEN + 2, backbone.canvas(quantiser))
    latent = backbone.encode(scene.image, runtime)
    *_, last = quantiser.quantise(latent)
    rebuilt = backbone.decode(last.accumulated, runtime)
    ratio = psnr(rebuilt, scene.image)
    yield ratio > MIN_PSNR, f"VAE round trip: PSNR {ratio:.1f} dB (needs {MIN_PSNR})"

    text, transformer = backbone.encode_prompt(scene.caption, runtime), backbone.transformer
    runtime.load_alone(transformer)
    inputs, bits = quantiser.teacher_forcing(latent.to(runtime.device))
    span = transformer.span(quantiser.schedule, range(5), runtime.device)
    guesses = log_odds(teacher_forced_logits(transformer, inputs, [text], span)) > 0
    right = (guesses == bits[:, span.tokens]).float().mean().item()
    yield right > MIN_BIT_ACCURACY, f"predicts {right:.0%} of the VAE's coarse bits (chance is 50%)"

    began = time.monotonic()
    image = InfinityPipeline(backbone, runtime=runtime)(scene.caption).tensors
    took, spread = time.monotonic() - began, image.std((2, 3)).mean().item()
    yield spread > 0.01, f"generated {image.shape[3]} px in {took:.1f} s, contrast {spread:.2f}"
    if options.out:
        write_image(options.out, torch.cat([scene.image, rebuilt, image], dim=-1)[0])


def _selector_norms(file: Checkpoint) -> dict[str, torch.Tensor]:
    released = (key for key in file.tensors if key.startswith("select_net."))
    return {key: file.tensors[key].clone() for key in released if key.endswith(".scale")}


def _control_net(path: Path, precision: Precision, device: torch.device) -> Iterator[Finding]:
    checkpoint = read_checkpoint(path)
    net = load_control_net(checkpoint, precision).to(device)
    yield True, f"every tensor is there, in the right shape: {path.name}, width {net.config.width}"

    if norms := checkpoint.map_files(_selector_norms):
        moved = sum(not (norm == 1).all() for norm in norms.values())
        verdict = "was trained" if moved else "was never trained"
        yield True, f"the selector {verdict}: {moved} of its {len(norms)} norms differ from 1"

    config, random = net.config, partial(torch.rand, device=device)
    step = Step(
        random(1, LATENT_CHANNELS, 8, 8),
        random(1),
        random(1, 8, config.context_width),
        random(1, config.pooled_width),
    )
    given = ConditionSet(tuple(Condition(kind, torch.rand(1, 3, 64, 64)) for kind in config.kinds))
    result = ControlNetRunner(net, given, step.latent)(step, [True] * len(config.kinds))
    assert result
    largest = result.residuals.single[-1].abs().max()
    yield bool(largest.isfinite()), f"one pass ran; its largest residual is {largest:.1f}"


def run(options: argparse.Namespace) -> None:
    """Print the report. The status is 1 if any check failed."""
    if not options.model and not options.control_net:
        raise ValueError("Name what to check, with --model, --control-net or both.")
    if options.speed and not options.model:
        raise ValueError("--speed times an Infinity model. Name one with --model.")
    if options.out and options.out.suffix.lower() != ".png":
        raise ValueError(f"--out must end in .png, and {options.out.name} does not.")
    device = choose_device()
    precision = Precision.named(options.precision, best_type(device)).on(device)
    versions = {x.name: x.version for x in metadata.distributions()}
    print(f"{platform.platform()}, Python {platform.python_version()}")
    print(
        ", ".join(f"{name} {versions.get(name, 'absent')}" for name in ("ponderweaver", *PACKAGES))
    )
    print(f"{torch.cuda.get_device_name() if device.type == 'cuda' else device}, {precision}")

    checks: list[Callable[[], Iterator[Finding]]] = []
    if options.model:
        checks.append(partial(_infinity, options, Runtime(device)))
    if options.control_net:
        checks.append(partial(_control_net, options.control_net, precision, device))
    failed = False
    for check in checks:
        try:
            with torch.no_grad():
                for passed, found in check():
                    print("ok  " if passed else "FAIL", found, flush=True)
                    failed |= not passed
        except (ValueError, OSError, RuntimeError, FloatingPointError) as error:
            # The report is meant to be posted, so it leaves out the user's home folder.
            print("FAIL", str(error).replace(str(Path.home()), "~"))
            failed = True
    if options.speed and failed:
        print("The speeds are not timed, since a check failed.")
    elif options.speed:
        print_speeds(shared.model_files(options), options.precision)
    if failed:
        raise SystemExit(1)
