"""Times the pack beside the baseline, on random weights. The last line is one JSON object."""

import argparse
import contextlib
import json
import math
import platform
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import torch

import generation_cost
import memory
import training_cost
from ponder_rig import PonderRig
from ponderweaver.models.infinity.schedule import BUDGETS
from ponderweaver.models.precision import PRECISIONS, Precision, best_type
from ponderweaver.pipelines.runtime import choose_device
from ponderweaver.pipelines.speed import SPEEDS
from ponderweaver.training.report import print_table
from timing import (
    Meter,
    Spread,
    Stages,
    Work,
    alternate,
    cut_products,
    speed_up,
    total_seconds,
    wall_clock,
)
from var_rig import Case, Rig

PARTS = (
    "headline",
    "ponder",
    "union",
    "projected",
    "memory",
    "survey",
    "growth",
    "nodes",
    "features",
)
# A ratio that the chosen parts do not measure is null.
RATIOS = ("var", "control", "sparse", "fastest", "ponder", "union")
# A cut VAE does this fraction of each side of the image.
VAE_CUT = 8

EXACT, CONTROL = Case(), Case(conditions=1, new_prompt=False)
SURVEY = {
    "square": EXACT,
    "wide": Case(ratio=0.571),
    "tall": Case(ratio=1.5),
    "new seed": Case(new_prompt=False),
    "batch 4": Case(batch=4),
    "one condition": Case(conditions=1),
    "one condition, new seed": CONTROL,
    "three conditions": Case(conditions=3),
    "editing": Case(editing=True),
    "8B": Case("8B"),
    "training step": Case(training=True),
}
GROWTH = {"usual": EXACT, "batch 10": Case(batch=10), "prompt x10": Case(words=319)}


class Bench:
    """The benchmark's parts. Each prints its table. Without CUDA, the work is cut and scaled."""

    def __init__(self, device: torch.device, precision: str, budget: str, rounds: int) -> None:
        self.device, self.budget, self.rounds = device, budget, rounds
        self.precision_name = precision
        self.precision = Precision.named(precision, best_type(device, math.inf)).on(device)
        self.cut, self.meter = device.type != "cuda", Meter(wall_clock(device))
        self.ratios: dict[str, Spread] = {}
        self.projections: dict[str, Any] = {}

    def rig(self, case: Case, budget: str, depth: int, vae_cut: int) -> Rig:
        """Return a rig whose stages the meter knows. `depth` and `vae_cut` apply if work is cut."""
        cuts = (depth, vae_cut) if self.cut else (None, 1)
        rig = Rig(case.model, budget, self.device, self.precision, *cuts)
        # A backward pass cannot be timed by stage, so a training step is not scaled.
        if not case.training:
            rig.watch(self.meter)
        return rig

    def compare(self, title: str, works: Mapping[str, Work]) -> dict[str, Spread]:
        """Time works in turn, print them, and return each one's speed-up over the first."""
        on_gpu = {} if self.cut else {name: self.warm_up(work) for name, work in works.items()}
        with cut_products(self.meter) if self.cut else contextlib.nullcontext():
            runs = alternate(self.meter.measure, works, self.rounds)
        first = next(iter(runs.values()))
        ratios = {name: speed_up(first, own) for name, own in runs.items()}
        stages = sorted({stage for own in runs.values() for stage in own[0]})

        def row(name: str, own: Sequence[Stages]) -> list[Any]:
            medians = [statistics.median(run.get(stage, 0.0) for run in own) for stage in stages]
            seconds = Spread.of(total_seconds(own))
            return [name, str(seconds), str(ratios[name]), *medians, *on_gpu.get(name, ())]

        columns = ["Seconds", "Speed-up", *stages, *(["First run s", "Peak GB"] if on_gpu else [])]
        print_table([title, *columns], [row(*item) for item in runs.items()])
        return ratios

    def warm_up(self, work: Work) -> tuple[float, float]:
        """Return a first run's seconds on a GPU, and its peak GB with both sides' weights."""
        torch.cuda.reset_peak_memory_stats()
        return sum(self.meter.measure(work).values()), torch.cuda.max_memory_allocated() / 1e9

    def headline(self) -> None:
        """Time the 2B from prompt to pixels: each preset, then one adapter."""
        rig = self.rig(EXACT, self.budget, 1, VAE_CUT)
        presets = {speed: rig.ours(Case(speed=speed)) for speed in SPEEDS}
        ratios = self.compare(f"2B at {self.budget}", {"baseline": rig.theirs(EXACT), **presets})
        fastest = max(ratios[speed] for speed in SPEEDS)
        self.ratios |= {"var": ratios["exact"], "sparse": ratios["sparse"], "fastest": fastest}
        if self.cut:  # Two blocks, as half of the real ones have Reference Attention.
            rig = self.rig(CONTROL, self.budget, 2, VAE_CUT)
        works = {"baseline": rig.theirs(CONTROL), "exact": rig.ours(CONTROL)}
        self.ratios["control"] = self.compare("One adapter, three-way guidance", works)["exact"]

    def ponder(self) -> None:
        """Time one FLUX step with PixelPonder's control."""
        rig = PonderRig(self.device, self.precision, self.cut)
        rig.watch(self.meter)
        works = {"baseline": rig.theirs(self.precision.compute), "default": rig.ours()}
        if not self.cut:
            works["blend"] = rig.ours("blend")
            works["baseline, float32 control"] = rig.theirs(torch.float32)
        self.ratios["ponder"] = self.compare("PixelPonder step", works)["default"]

    def union(self) -> None:
        """Time one FLUX step at 1024 px with four maps on a union ControlNet."""
        from union_rig import UnionRig

        rig = UnionRig(self.device, self.precision.compute, self.cut)
        rig.watch(self.meter)
        works = {"stock chain": rig.step(rig.chain()), "default": rig.step(rig.ours())}
        self.ratios["union"] = self.compare("Union Pro 2.0 step", works)["default"]

    def projected(self) -> None:
        """Count the work of generation and training, and project their times on GPUs."""
        self.projections = generation_cost.report() | training_cost.report()

    def memory(self) -> None:
        """Compute the peak memory of generation."""
        print_table(["Computed at 1024 px", "Weights GB", "Working GB", "Peak GB"], memory.table())

    def survey(self) -> None:
        """Time other shapes, batches, conditions and models; at 256 px if work is cut."""
        for name, case in SURVEY.items():
            # The baseline's dense training mask does not fit a GPU at 1024 px.
            budget = "0.06M" if self.cut else "0.25M" if case.training else self.budget
            rig = self.rig(case, budget, 6 if case.training else 2, 2)
            title = f"{name}, at {budget}" + ", 6 blocks" * (case.training and self.cut)
            self.compare(title, {"baseline": rig.theirs(case), "exact": rig.ours(case)})
            del rig

    def growth(self) -> None:
        """Time a batch and a prompt ten times the usual size."""
        rig = self.rig(EXACT, "0.06M" if self.cut else self.budget, 2, 2)
        self.compare("Growth", {name: rig.ours(case) for name, case in GROWTH.items()})

    def nodes(self) -> None:
        """Time what ComfyUI's server adds."""
        from node_cost import best_seconds

        direct, served = best_seconds(self.precision_name)
        print_table(["Direct s", "In the server s", "Ratio"], [[direct, served, served / direct]])

    def features(self) -> None:
        """Time starting, loading, preprocessing and routing."""
        import feature_cost

        feature_cost.report()

    def summary(self) -> dict[str, Any]:
        """Return the figures of the parts that have run."""
        if not self.ratios:
            return self.projections
        found = {f"{name}_speedup": [round(x, 2) for x in own] for name, own in self.ratios.items()}
        return {
            **{f"{name}_speedup": None for name in RATIOS},
            **{key: median for key, (median, *_) in found.items()},
            "spread": {key: bounds for key, (_, *bounds) in found.items()},
            "device": self.device.type,
            "dtype": str(self.precision.compute).removeprefix("torch."),
            "budget": self.budget,
            "scaled": self.cut,
            **self.projections,
        }


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the parts that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: the first three")
    parser.add_argument("--precision", choices=PRECISIONS, default="auto")
    parser.add_argument("--budget", choices=BUDGETS, default="1M", help="Infinity's pixel budget")
    parser.add_argument("--rounds", type=int, default=3, help="how often each side is timed")
    options = parser.parse_args(arguments)
    if not set(options.parts) <= set(PARTS) or options.rounds < 1:
        parser.error(f"The parts are {', '.join(PARTS)}, and there is at least one round.")
    bench = Bench(choose_device(), options.precision, options.budget, options.rounds)
    name = platform.machine() if bench.cut else torch.cuda.get_device_name()
    threads, dtype = torch.get_num_threads(), bench.precision.compute
    print(f"{bench.device}, {name}, {threads} threads, {dtype}, torch {torch.__version__}")
    parts = options.parts or PARTS[:3]
    if set(parts) - {"projected", "memory", "nodes", "features"}:
        print(f"Times are medians of {options.rounds} rounds, with the lowest and the highest.")
        if bench.cut:
            print("Depth, products and the VAE's image are cut, and scaled to their real size.")
    for part in parts:
        getattr(bench, part)()
    print(json.dumps(bench.summary()))


if __name__ == "__main__":
    main()
