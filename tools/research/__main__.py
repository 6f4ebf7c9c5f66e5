"""The commands behind `make retrain`, `measure` and `photos`. They need the `research` extra."""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ponderweaver import demo
from ponderweaver.kernels.attention import plain_attention
from ponderweaver.nodes.host.standalone import use_comfyui
from ponderweaver.training.recipe import Recipe

PHOTO_MODELS = Path(__file__).parent / "photo_models"


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command."""
    top = argparse.ArgumentParser("research", description=__doc__)
    commands = top.add_subparsers(required=True)
    retrain = commands.add_parser("retrain", help="train the demo models from nothing")
    retrain.set_defaults(run=run_retrain)
    measure = commands.add_parser("measure", help="measure the demo models on unseen scenes")
    measure.set_defaults(run=run_measure)
    measure.add_argument("--scenes", type=int, default=100)
    measure.add_argument("--sheets", type=Path, default=Path("output"), help="for contact sheets")
    photos = commands.add_parser("photos", help="train and measure on photographs")
    photos.set_defaults(run=run_photos)
    add = photos.add_argument
    add("part", choices=("miniature", "recipes", "speeds", "ablations"))
    add("--photos", type=Path, required=True, help="a folder that holds train and test")
    add("--model", type=Path, default=PHOTO_MODELS / demo.TRANSFORMER, help="any Infinity")
    add(
        "--images",
        type=int,
        default=50,
        help="unseen images to measure on; recipes uses twice this",
    )
    add("--states", type=Path, default=Path("runs/photos"), help="the training states' folder")
    add("--length", type=float, default=1.0, help="scales every training run's steps")
    for parser in (retrain, measure):
        add = parser.add_argument
        add("parts", nargs="*", help="the stages or tables to run (default: all)")
        add("--comfyui", type=Path, help="a ComfyUI checkout, whose FLUX class is borrowed")
        add("--models", type=Path, default=demo.FOLDER, help="the models' folder")
        add("--states", type=Path, default=Path("runs/demo"), help="the training states' folder")
        add("--length", type=float, default=1.0, help="scales every training run's steps")
    options = top.parse_args(arguments)
    options.run(options)


def _new_flux(comfyui: Path | None, shape: Any, tensors: Any) -> Any:
    use_comfyui(comfyui)
    from ponderweaver.nodes.host.flux_training import training_flux

    return training_flux(shape, tensors, plain_attention)


def _run(parts: dict[str, Any], chosen: list[str]) -> None:
    if unknown := set(chosen) - set(parts):
        raise ValueError(f"There is no part {min(unknown)}; choose from {', '.join(parts)}.")
    for name, part in parts.items():
        if name in chosen or not chosen:
            part()


def run_retrain(options: argparse.Namespace) -> None:
    """Run the recipe. A stage continues from its saved state."""
    from .recipe import stages
    from .stage import Workspace

    space = Workspace(options.models, options.states, options.length)
    _run(stages(space, partial(_new_flux, options.comfyui)), options.parts)


def run_measure(options: argparse.Namespace) -> None:
    """Print the tables of the docs."""
    from .recipe import tables
    from .stage import Workspace

    space, new_flux = (
        Workspace(options.models, options.states, options.length),
        partial(_new_flux, options.comfyui),
    )
    _run(tables(space, new_flux, options.scenes, options.sheets), options.parts)


def run_photos(options: argparse.Namespace) -> None:
    """Train the photo miniature, or run a study on it or on another model."""
    from . import ablations, photo_miniature, recipe_study, speed_study
    from .adapter_study import AdapterStudy
    from .stage import Workspace

    space = Workspace(options.model.parent, options.states, options.length)
    if options.part == "miniature":
        if options.model.exists():
            raise SystemExit(f"{options.model} exists. Give --model a path in a new folder.")
        photos = photo_miniature.Photos(options.photos / "train")
        photo_miniature.train_vae(space, photos)
        photo_miniature.train_transformer(space, photos)
        return
    study = AdapterStudy(space, options.model, options.photos, options.images)
    if options.part == "recipes":
        fresh = AdapterStudy(space, options.model, options.photos, options.images, options.images)
        recipe_study.compare_recipes(study, fresh)
    elif options.part == "speeds":
        speed_study.compare_speeds(study)
    else:
        ablations.own_model_ablations(study, Recipe.steps)


if __name__ == "__main__":
    main()
