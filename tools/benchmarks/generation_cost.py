"""The counted work and projected time of one image from the 2B at 1024 px."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from instruments import META, on_meta
from ponderweaver.kernels.fused import BACKENDS
from ponderweaver.models.precision import Precision
from ponderweaver.pipelines.speed import SPEEDS
from ponderweaver.training.report import print_table
from projection import (
    COUNT_COLUMNS,
    GPU,
    H100,
    RTX_4070,
    RTX_4090,
    ProjectedRuntime,
    Projection,
    project,
)
from var_rig import Case, Rig


class Row(NamedTuple):
    """A case, the kernel libraries that are installed, and the precision."""

    case: Case = Case()
    backends: Sequence[str] = tuple(BACKENDS)
    precision: str = "bf16"


NO_TRITON = ("kitchen", "cublas")
ADAPTER: Any = {"conditions": 1, "new_prompt": False}
ROWS = {
    "exact, torch alone": Row(backends=["cublas"]),
    "exact, no Triton": Row(backends=NO_TRITON),
    **{speed: Row(Case(speed=speed)) for speed in SPEEDS},
    **{f"{speed}, int8": Row(Case(speed=speed), precision="int8") for speed in ("exact", "sparse")},
    "skip fine detail, int8, no Triton": Row(Case(speed="skip fine detail"), NO_TRITON, "int8"),
    "one adapter": Row(Case(**ADAPTER, image_guidance=1.0)),
    "one adapter, sparse": Row(Case(**ADAPTER, image_guidance=1.0, speed="sparse")),
    "one adapter, three-way guidance": Row(Case(**ADAPTER)),
}


def project_baseline(rig: Rig, case: Case) -> Projection:
    """Project the baseline, which offloads nothing."""
    with on_meta():
        work = rig.theirs(case)
    return project(work)


def project_pack(
    rig: Rig, case: Case, gpu: GPU, backends: Sequence[str] = tuple(BACKENDS)
) -> Projection:
    """Project a warm run of the pack, with the offloading that a GPU's memory calls for."""
    runtime, works = ProjectedRuntime(gpu), []
    project(lambda: runtime.load([rig.backbone.vae], 0))
    project(lambda: works.append(rig.ours(case, runtime)), backends)
    return project(works[0], backends)


def report() -> dict[str, Any]:
    """Print the table, and return the RTX 4090's seconds."""
    rigs = {x: Rig("2B", "1M", META, Precision.named(x, torch.bfloat16)) for x in ("bf16", "int8")}
    runs = {"baseline": project_baseline(rigs["bf16"], Case())}
    offloading = {}
    for name, (case, backends, precision) in ROWS.items():
        runs[name] = project_pack(rigs[precision], case, RTX_4090, backends)
        small = project_pack(rigs[precision], case, RTX_4070, backends)
        offloading[name] = [small.seconds(RTX_4070), small.counts.uploaded / 1e9]
    seconds = {name: run.seconds(RTX_4090) for name, run in runs.items()}
    times = [f"{gpu.name}, s" for gpu in (RTX_4090, H100, RTX_4070)]
    print_table(
        ["Projected: 2B at 1024 px", *COUNT_COLUMNS, *times, "GB uploaded there"],
        [
            [name, *run.counts.row(), seconds[name], run.seconds(H100), *offloading.get(name, "--")]
            for name, run in runs.items()
        ],
    )
    figures = {
        "baseline": seconds["baseline"],
        "exact": seconds["exact"],
        "exact_no_triton": seconds["exact, no Triton"],
        "sparse_8bit": seconds["sparse, int8"],
        "fastest": min(seconds.values()),
    }
    return {"rtx4090": {name: round(figure, 3) for name, figure in figures.items()}}
