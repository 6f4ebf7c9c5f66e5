"""Peak device memory at real size, computed from the allocations that the real code makes."""

import math
from collections.abc import Sequence

import torch
from torch import nn

from instruments import BF16, META, MetaDevice, on_meta
from ponder_rig import PonderRig
from ponderweaver.models.loading import weight_bytes
from ponderweaver.models.precision import Precision
from ponderweaver.pipelines.condition_cache import ConditionKV
from ponderweaver.pipelines.runtime import Runtime
from var_rig import KINDS, Case, Rig

GB = 1e9


class RecordingRuntime(Runtime):
    """Stands for a host with `room` bytes for work. It notes what each stage asks for and takes."""

    def __init__(self, meta: MetaDevice, room: float) -> None:
        super().__init__(META)
        self.meta, self.limit = meta, room
        self.conditions = self.idle = 0
        self.stages: list[dict[str, float]] = []

    def room(self, modules: Sequence[nn.Module]) -> float:
        """Return the same room beside any modules."""
        return self.limit

    def load(self, modules: Sequence[nn.Module], working_bytes: float) -> None:
        """End the last stage, and begin another."""
        self.close()
        # The run allocates a condition's keys and values. They are its working memory while it
        # samples, and afterwards they can be offloaded.
        conditions = weight_bytes([x for x in modules if isinstance(x, ConditionKV)])
        if not conditions:
            self.stages.append({"weights": weight_bytes(modules), "planned": working_bytes})
            self.meta.peak, self.idle = self.meta.held, self.conditions
        self.conditions = max(self.conditions, conditions)

    def close(self) -> None:
        """Note the peak of the last stage."""
        if self.stages:
            self.stages[-1]["working"] = self.meta.peak - self.idle


def generation_stages(
    case: Case, precision: str = "bf16", room: float = math.inf
) -> list[dict[str, float]]:
    """Return each stage's weights, and its planned and its true working memory."""
    rig = Rig(case.model, "1M", META, Precision.named(precision, torch.bfloat16))
    for kind in KINDS[: case.conditions]:  # Their weights are no part of the working memory.
        rig.adapter(kind)
    with on_meta() as meta:
        runtime = RecordingRuntime(meta, room)
        rig.ours(case, runtime, warm=False)()
        runtime.close()
    return runtime.stages


def ponder_peak() -> tuple[float, float]:
    """Return the control net's weights and working memory, in bytes."""
    rig = PonderRig(META, BF16, cut=True)
    with on_meta() as meta:
        rig.ours("blend")()
    return weight_bytes([rig.net]), meta.peak


def table() -> list[list[object]]:
    """Return rows of a name, the weights of the stage that peaks, and its working memory, in GB."""
    two_way = Case(conditions=1, image_guidance=1.0)
    rows = []
    for name, arguments in {
        "2B, bf16": (Case(), "bf16", math.inf),
        "2B, bf16, one adapter": (two_way, "bf16", math.inf),
        "2B, bf16, one adapter, three-way guidance": (Case(conditions=1), "bf16", math.inf),
        "2B, bf16, sparse": (Case(speed="sparse"), "bf16", math.inf),
        "2B, int8, sparse": (Case(speed="sparse"), "int8", math.inf),
        "2B, fp8, one adapter, cache offloaded": (two_way, "fp8", 0),
        "2B, fp8, three adapters, three-way, offloaded": (Case(conditions=3), "fp8", 0),
        "8B, fp8": (Case("8B"), "fp8", math.inf),
        "8B, fp8, cache offloaded": (Case("8B"), "fp8", 0),
    }.items():
        worst = max(generation_stages(*arguments), key=lambda x: x["weights"] + x["working"])
        rows.append((name, worst["weights"], worst["working"]))
    rows.append(("PixelPonder's control side, blend", *ponder_peak()))
    return [
        [name, weights / GB, working / GB, (weights + working) / GB]
        for name, weights, working in rows
    ]
