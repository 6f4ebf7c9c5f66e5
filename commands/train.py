"""`ponderweaver train`. For several GPUs, start it through `accelerate launch`."""

import argparse
import json
from typing import Any

from ..conditions.kinds import parse_kinds
from ..conditions.sets import PATCH_SIZES
from ..files.paths import user_path
from ..training.recipe import ADAPTER_RECIPES, Recipe
from . import options as shared

SETTINGS = (
    *("data", "out", "cache", "depth_model", "start_from", "steps", "hours", "batch_size"),
    *("micro_batch", "learning_rate", "seed", "save_every", "rank", "blocks", "patch_size"),
    "zero_output",
)
# The options that only one method takes, with their defaults.
OWN_OPTIONS: dict[str, dict[str, Any]] = {
    "scaleweaver": {"recipe": "auto", "blocks": None},
    "pixelponder": {"selector_width": 0, "patch_size": None, "zero_output": None},
}


def add_commands(commands: Any) -> None:
    """Add `train` to a parser's commands."""
    parser = commands.add_parser("train", help="train an adapter or a control net")
    parser.set_defaults(run=run)
    shared.add_data_options(parser)
    add = parser.add_argument
    add(
        "--out",
        required=True,
        type=user_path,
        help="the .safetensors to make; state goes in NAME.run",
    )
    add("--plan", action="store_true", help="tell what was found and is needed, and train nothing")
    add("--hours", type=float, help="fit the whole schedule into this time")
    add("--from", type=user_path, dest="start_from", metavar="FILE", help="start from this model")
    add(
        "--recipe",
        choices=["auto", *ADAPTER_RECIPES],
        default="auto",
        help="scaleweaver; auto is overnight, or paper if --learning-rate is given",
    )
    add("--cache", type=user_path, help="for latents and text features (default: in NAME.run)")
    add("--steps", type=int, help="default, as for the next three: the recipe's, or the run's own")
    add("--batch-size", type=int, help="images per step, over all processes")
    add("--learning-rate", type=float)
    add("--micro-batch", type=int, help="images in memory at once, per process")
    add("--seed", type=int)
    add("--save-every", type=int, help=f"steps between saves (default {Recipe.save_every})")
    add("--rank", type=int, help=f"LoRA's rank (default {Recipe.rank})")
    add("--blocks", type=int, help="scaleweaver: how many blocks read the map (default: half)")
    add(
        "--selector-width",
        type=int,
        default=0,
        help="pixelponder: FLUX's, or 512 with --from",
    )
    add("--patch-size", type=int, choices=PATCH_SIZES, help="pixelponder: default 2")
    add(
        "--no-zero-init",
        action="store_const",
        const=False,
        dest="zero_output",
        help="pixelponder: no zero-initialised output layers",
    )


def run(options: argparse.Namespace) -> None:
    """Train, or continue the run that made the same output."""
    from accelerate import PartialState

    from ..training.api import job_beside
    from ..training.pixelponder.job import PonderJob
    from ..training.progress import ProgressBars
    from ..training.scaleweaver.job import AdapterJob

    for other in OWN_OPTIONS.keys() - {options.method}:
        shared.warn_if_given(options, OWN_OPTIONS[other], f"it is for {other}")
    kinds, bars = parse_kinds(options.kinds), ProgressBars()
    job = job_beside(**{name: x for name in SETTINGS if (x := getattr(options, name)) is not None})
    method: PonderJob | AdapterJob
    if options.method == "pixelponder":
        options.low_memory |= bool(job.start_from)  # Fine-tuning is to fit 24 GB.
        method = PonderJob(shared.load_flux(options), kinds, job, options.selector_width)
    else:
        files = shared.model_files(options)
        method = AdapterJob(files, kinds, job, options.recipe, options.low_memory)
    if options.plan:
        job.run_folder.check_output()
        plan = method.plan(job.survey(kinds, bars.status, writes=False))
        PartialState().print(plan.describe(), json.dumps(plan.summary()), sep="\n")
    else:
        try:
            PartialState().print(method.train(bars).file)
        except KeyboardInterrupt:
            if job.run_folder.state.exists():
                bars.notice(f"\nStopped, and saved in {job.folder}. The same command continues.")
            raise
    PartialState().destroy_process_group()
