"""`ponderweaver train`. For several GPUs, start it through `accelerate launch`."""

import argparse
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..models.request import parse_kinds
from ..models.scaleweaver.adapter import AdapterConfig
from ..training.recipe import PONDER_RECIPE, Recipe
from . import options as shared

SETTINGS = ("steps", "batch_size", "micro_batch", "learning_rate", "seed", "save_every")
PRINT_SECONDS = 10


def add_commands(commands: Any) -> None:
    """Add `train` to a parser's commands."""
    parser = commands.add_parser("train", help="train an adapter or a control net")
    parser.set_defaults(run=run)
    shared.add_data_options(parser)
    add = parser.add_argument
    add("--out", required=True, type=Path, help="the .safetensors to make; state goes in NAME.run")
    add("--cache", type=Path, help="for latents and text features (default: in NAME.run)")
    add("--steps", type=int, help="default, as for the next two: the paper's")
    add("--batch-size", type=int, help="pictures per step, over all processes")
    add("--learning-rate", type=float)
    add("--micro-batch", type=int, default=1, help="pictures in memory at once, per process")
    add("--seed", type=int)
    add("--save-every", type=int, help=f"steps between saves (default {Recipe.save_every})")
    add("--rank", type=int, default=AdapterConfig.rank, help="scaleweaver: LoRA's rank")
    add("--selector-width", type=int, default=0, help="pixelponder: default is FLUX's width")


def run(options: argparse.Namespace) -> None:
    """Train, or continue the run that made the same output."""
    from accelerate import PartialState

    from ..training.job import Job
    from ..training.ponder_job import train_ponder
    from ..training.progress import Watcher, describe
    from ..training.scaleweaver_job import train_scaleweaver

    state = PartialState(cpu=shared.choose_device().type == "cpu")

    class Printer(Watcher):
        next_line = 0.0

        def status(self, doing: str, done: int, total: int) -> None:
            if state.is_main_process:
                shared.print_status(doing, done, total)

        def progress(self, progress: Any, sample: Any) -> None:
            if progress.saved or time.monotonic() > self.next_line:
                print(describe(progress), flush=True)
                self.next_line = time.monotonic() + PRINT_SECONDS

    kinds, on_flux = parse_kinds(options.kinds), options.method == "pixelponder"
    if options.out.suffix != ".safetensors":
        raise ValueError(f"--out must end in .safetensors, and {options.out.name} does not.")
    if not on_flux and len(kinds) > 1:
        raise ValueError("A ScaleWeaver adapter learns one kind. Train one for each.")
    given = {
        name: getattr(options, name) for name in SETTINGS if getattr(options, name) is not None
    }
    recipe, folder = (
        replace(PONDER_RECIPE if on_flux else Recipe(), **given),
        options.out.with_suffix(".run"),
    )
    depth = shared.load_depth(options, state.device)
    job = Job(options.data, options.out, folder, options.cache or folder / "cache", recipe, depth)
    if on_flux:
        parts = shared.load_flux(options)
        train_ponder(parts, kinds, job, Printer(), options.selector_width)
    else:
        files = shared.backbone_files(options)
        train_scaleweaver(files, kinds[0], job, Printer(), options.rank, options.low_memory)
    state.print(options.out)
    state.destroy_process_group()
