"""The demo's training stages and its tables, each in order."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import editing_cost
from ponderweaver import demo

from . import (
    ablations,
    depth,
    flux,
    infinity,
    measure_photo_editing,
    measure_released,
    pixelponder,
    union,
)
from .measure_editing import EditingStudy
from .measure_flux import FluxStudy
from .measure_strength import strengths
from .measure_union import UnionStudy
from .measure_var import VARStudy
from .stage import Workspace

ADAPTER_STEPS = {
    "canny": 4000,
    "depth": 1800,
    "sketch": 1800,
    "grey": 1200,
    "blur": 800,
    "palette": 800,
}

Parts = dict[str, Callable[[], None]]


def stages(space: Workspace, new_flux: flux.FluxFactory) -> Parts:
    """Return the stages. Each needs only the files of earlier ones."""
    return {
        "vae": partial(infinity.train_vae, space),
        "transformer": partial(infinity.train_transformer, space),
        **{
            kind: partial(infinity.train_demo_adapter, space, kind, steps)
            for kind, steps in ADAPTER_STEPS.items()
        },
        "depth-estimator": partial(depth.train_depth, space),
        "flux": partial(flux.train_flux, space, new_flux),
        "control-net": partial(pixelponder.train_control_net, space, new_flux),
        "released-rule": partial(pixelponder.train_released_rule, space, new_flux),
        "fine-tuned": partial(pixelponder.fine_tune_released_rule, space, new_flux),
        "union": partial(union.train_union, space, new_flux),
    }


def tables(space: Workspace, new_flux: flux.FluxFactory, scenes: int, sheets: Path) -> Parts:
    """Return what prints each table. Three need their stages first; ablations train."""
    var = cache(lambda: VARStudy(space.models, scenes, sheets))
    released = space.states / pixelponder.RELEASED_RULE_FILE
    on_flux = cache(lambda: FluxStudy(space.models, new_flux, scenes, sheets))
    return {
        "adapters": lambda: var().adapters(),
        "routing": lambda: var().routing(),
        "conflict": lambda: var().conflict(),
        "editing": lambda: EditingStudy(var()).run(),
        "editing-cost": editing_cost.report,
        "editing-photos": lambda: measure_photo_editing.report(scenes),
        "speeds": lambda: var().speeds(),
        "adapter-ablations": lambda: ablations.adapter_ablations(space, var()),
        "control-net-ablations": lambda: ablations.control_net_ablations(
            space, new_flux, on_flux()
        ),
        "union": lambda: UnionStudy(on_flux()).policies(),
        "policies": lambda: on_flux().policies(space.models / demo.CONTROL_NET),
        "strengths": lambda: strengths(var(), on_flux()),
        "released-rule": lambda: measure_released.policies(
            on_flux(), released, ("alternate", "content")
        ),
        "released-sizes": lambda: measure_released.sizes(on_flux(), released),
        "fine-tuned": lambda: measure_released.policies(
            on_flux(), space.states / pixelponder.FINE_TUNED_FILE, ("learned",)
        ),
    }
