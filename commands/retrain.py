"""`ponderweaver retrain-demo` and `measure-demo`. Both need the `demo` extra."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from ..kernels.attention import plain_attention
from ..models import demo
from ..nodes.standalone import use_comfyui


def add_commands(commands: Any) -> None:
    """Add the two commands to a parser's."""
    retrain = commands.add_parser("retrain-demo", help="train the demo models from nothing")
    retrain.set_defaults(run=run_retrain)
    retrain.add_argument("--length", type=float, default=1.0, help="scales every stage's steps")
    measure = commands.add_parser("measure-demo", help="measure the demo models on unseen scenes")
    measure.set_defaults(run=run_measure)
    measure.add_argument("--scenes", type=int, default=100)
    measure.add_argument("--sheets", type=Path, default=Path("output"), help="for contact sheets")
    for parser in (retrain, measure):
        add = parser.add_argument
        add("parts", nargs="*", help="the stages or tables to run (default: all)")
        add("--comfyui", type=Path, help="a ComfyUI checkout, whose FLUX class is borrowed")
        add("--models", type=Path, default=demo.FOLDER, help="the models' folder")
        add("--states", type=Path, default=Path("runs/demo"), help="the training states' folder")


def _new_flux(comfyui: Path | None, shape: Any, tensors: Any) -> Any:
    use_comfyui(comfyui)
    from ..nodes.flux_training import training_flux

    return training_flux(shape, tensors, plain_attention)


def _run(parts: dict[str, Any], chosen: list[str]) -> None:
    if unknown := set(chosen) - set(parts):
        raise ValueError(f"There is no part {min(unknown)}; choose from {', '.join(parts)}.")
    for name, part in parts.items():
        if name in chosen or not chosen:
            part()


def run_retrain(options: argparse.Namespace) -> None:
    """Run the recipe. A stage continues from its saved state."""
    from ..training.demo.recipe import stages
    from ..training.demo.stage import Workspace

    space = Workspace(options.models, options.states, options.length)
    _run(stages(space, partial(_new_flux, options.comfyui)), options.parts)


def run_measure(options: argparse.Namespace) -> None:
    """Print the tables of the docs."""
    from ..training.demo.recipe import tables
    from ..training.demo.stage import Workspace

    space, new_flux = Workspace(options.models, options.states), partial(_new_flux, options.comfyui)
    _run(tables(space, new_flux, options.scenes, options.sheets), options.parts)
