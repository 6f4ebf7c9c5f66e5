"""`ponderweaver evaluate`. It needs the `evaluate` extra, and for `--quality` the `quality` one."""

import argparse
import json
import sys
from typing import Any

from torch import Tensor

from .. import demo
from ..conditions.geometry import Size
from ..conditions.kinds import parse_kinds
from ..conditions.sets import POLICIES, Condition, ConditionSet, check_strength
from ..files.checkpoints import read_checkpoint
from ..files.paths import user_path
from ..models.pixelponder.control_net import STEPS, STRENGTH
from ..models.pixelponder.loading import load_control_net
from ..models.precision import Precision, best_type
from ..pipelines.control import Control
from ..pipelines.infinity import InfinityPipeline
from ..pipelines.releases import find_adapter
from ..pipelines.request import PER_SCALE, Request, parse_per_scale
from ..pipelines.runtime import choose_device
from ..pipelines.speed import SPEEDS
from . import options as shared

# The settings of Infinity's sampler that are options here, with their defaults.
SAMPLING = {name: getattr(Request, name) for name in ("negative", *PER_SCALE, "top_p", "speed")}
# The options that only one method takes, with their defaults, and each method's default strength.
OWN_OPTIONS: dict[str, dict[str, Any]] = {
    "scaleweaver": SAMPLING | {"adapter": []},
    "pixelponder": {"steps": STEPS, "control_net": None},
}
STRENGTHS = {"scaleweaver": Control.strength, "pixelponder": STRENGTH}
# The size that a model generates at, its generator, and what to record of it.
Model = tuple[Size, Any, dict[str, Any]]


def per_scale(text: str) -> Any:
    """Read an option that is one number, or several."""
    try:
        return parse_per_scale(text, "it")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_commands(commands: Any) -> None:
    """Add `evaluate` to a parser's commands."""
    parser = commands.add_parser("evaluate", help="measure control on images with captions")
    parser.set_defaults(run=run)
    shared.add_data_options(parser)
    add = parser.add_argument
    add(
        "--out",
        required=True,
        type=user_path,
        help="a new folder for the table, sheet and images",
    )
    shared.add_adapter_option(parser)
    add("--control-net", type=user_path, help="pixelponder; the demo has its own")
    add("--no-control", action="store_true", help="measure the backbone alone, for comparison")
    add("--policy", choices=POLICIES, default="auto")
    add("--seed", type=int, default=0, help="the first image's; each next one has one more")
    add("--steps", type=int, default=STEPS, help=f"pixelponder: denoising steps (default {STEPS})")
    add(
        "--control-strength",
        type=float,
        help=f"default {Control.strength:g}, or {STRENGTH} on FLUX",
    )
    for name, default in SAMPLING.items():
        kind = per_scale if name in PER_SCALE else type(default)
        choices, about = (
            SPEEDS if name == "speed" else None,
            f"as in generate (default {default!r})",
        )
        add("--" + name.replace("_", "-"), type=kind, default=default, choices=choices, help=about)
    add("--limit", type=int, default=5000, help="the most images to use (default 5000)")
    add("--tolerance", type=int, default=1, help="pixels within which an edge counts (default 1)")
    add("--quality", action="store_true", help="also FID, CLIP score, CLIP-IQA and MUSIQ")


def _settle_sampling(options: argparse.Namespace) -> None:
    """Refuse bad settings before the models load, and drop those of the other method."""
    Request("", seed=options.seed, **{name: getattr(options, name) for name in SAMPLING})
    if options.control_strength is None:
        options.control_strength = STRENGTHS[options.method]
    check_strength(options.control_strength)
    for method in OWN_OPTIONS.keys() - {options.method}:
        for name, default in OWN_OPTIONS[method].items():
            if vars(options).pop(name) != default:
                raise ValueError(f"--{name.replace('_', '-')} is a setting of {method} alone.")


def _given(options: argparse.Namespace, maps: dict[str, Tensor]) -> ConditionSet:
    used = {} if options.no_control else maps
    return ConditionSet(tuple(Condition(*item) for item in used.items()), policy=options.policy)


def _on_infinity(options: argparse.Namespace, kinds: list[str]) -> Model:
    files, sampling = shared.model_files(options), {x: getattr(options, x) for x in SAMPLING}
    used = () if options.no_control else kinds
    adapters = {kind: find_adapter(kind, options.adapter, files.transformer) for kind in used}
    pipeline = InfinityPipeline.load(files, precision="fp8" if options.low_memory else "auto")
    for kind, file in adapters.items():
        pipeline = pipeline.with_adapter(file, kind=kind, strength=options.control_strength)

    def generate(caption: str, maps: dict[str, Tensor], seed: int) -> Tensor:
        return pipeline(caption, seed=seed, conditions=_given(options, maps), **sampling).tensors

    canvas = pipeline.backbone.canvas_for((1, 1))
    return canvas, generate, files._asdict() | {"adapter": adapters}


def _on_flux(options: argparse.Namespace) -> Model:
    sampling = {"steps": options.steps, "strength": vars(options).pop("control_strength")}
    path = options.control_net or demo.resolve(options.model, demo.FLUX).with_name(demo.CONTROL_NET)
    if not path.exists():
        raise ValueError(f"There is no {path}. Name the control net with --control-net.")
    parts, device = shared.load_flux(options), choose_device()
    net = load_control_net(read_checkpoint(path), Precision.named("auto", best_type(device)))
    canvas = net.config.made_for.canvas((1, 1))

    def generate(caption: str, maps: dict[str, Tensor], seed: int) -> Tensor:
        control = None if options.no_control else (net.to(device), _given(options, maps))
        return parts.generate(parts.encode_text(caption), canvas, seed, device, control, **sampling)

    return canvas, generate, {"control_net": path} | sampling


def run(options: argparse.Namespace) -> None:
    """Measure, and print the table."""
    from ..training.data.survey import survey_data
    from ..training.evaluation import Protocol, check_evaluation, evaluate
    from ..training.progress import ProgressBars

    if min(options.limit, options.steps) < 1 or options.tolerance < 0:
        raise ValueError("--limit and --steps must be 1 or more, and --tolerance 0 or more.")
    _settle_sampling(options)
    kinds, status = parse_kinds(options.kinds), ProgressBars().status
    has_depth = bool(options.depth_model)
    survey = survey_data(options.data, kinds, has_depth, status=status, limit=options.limit)
    check_evaluation(survey, options.out)
    print(*survey.describe(), sep="\n", file=sys.stderr)
    on_flux = options.method == "pixelponder"
    canvas, generate, loaded = _on_flux(options) if on_flux else _on_infinity(options, kinds)
    given = {name: x for name, x in vars(options).items() if name != "run"}
    settings = json.loads(json.dumps(given | loaded, default=str))
    depth = shared.load_depth(options)
    protocol = Protocol(canvas, options.seed, depth, options.tolerance, options.quality, settings)
    print(evaluate(survey, generate, protocol, options.out, status))
