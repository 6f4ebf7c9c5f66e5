"""The overnight recipe against the paper's, on unseen images, at a tenth of the FLOPs."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ponderweaver.training.progress import ProgressBars
from ponderweaver.training.report import print_table
from ponderweaver.training.scaleweaver.job import AdapterJob

from .adapter_study import AdapterStudy, Point
from .gain import share_of_gain


class Comparison(NamedTuple):
    """The sizes of one kind's comparison.

    The best of the paper's `rates` goes on to `steps`. The default recipe is trained `runs` times.
    Each recipe generates at least `samples` images for a map, shared among its adapters.
    """

    rates: tuple[float, ...]
    steps: int
    runs: int
    samples: int


COMPARISONS = {
    "canny": Comparison((1e-3, 4e-3, 1.6e-2), 1000, runs=3, samples=9),
    "grey": Comparison((1e-3, 4e-3), 500, runs=1, samples=2),
}
TRIAL_STEPS, SAVE_EVERY = 100, 100
# At its constant rate the paper's score never settles, so its level is the mean over its last step
# and these further ones. Their FLOPs are not counted.
LEVEL_STEPS = (0, 20, 40, 60, 80)
PANEL, MARGIN = (420, 300), 50


def paper_job(study: AdapterStudy, kind: str, rate: float, steps: int) -> AdapterJob:
    """Return the paper's run at a rate."""
    settings = {"learning_rate": rate, "save_every": SAVE_EVERY}
    return study.job(f"paper {rate:g}", kind, "paper", steps, **settings)


def paper_curve(study: AdapterStudy, kind: str) -> tuple[float, list[Point]]:
    """Return the paper's best rate, and its run."""

    def curve(rate: float, steps: int) -> list[Point]:
        return study.curve(paper_job(study, kind, rate, steps))

    sizes, sign = COMPARISONS[kind], 1 if kind == "canny" else -1
    best = max(sizes.rates, key=lambda rate: sign * curve(rate, TRIAL_STEPS)[0].score)
    return best, curve(best, sizes.steps)


def paper_adapters(study: AdapterStudy, kind: str, rate: float) -> list[Path]:
    """Continue the paper's run, and return a copy of its adapter at each of `LEVEL_STEPS`."""
    files = []
    for further in LEVEL_STEPS:
        run = paper_job(study, kind, rate, COMPARISONS[kind].steps + further)
        files.append(run.job.out.with_stem(f"{run.job.out.stem} step {run.recipe.steps}"))
        if not files[-1].exists():
            shutil.copy(run.train(ProgressBars()).file, files[-1])
    return files


def overnight_runs(study: AdapterStudy, kind: str) -> tuple[list[Point], list[Path]]:
    """Train the default recipe on a tenth of the paper's FLOPs. Return a curve and the adapters."""
    sizes = COMPARISONS[kind]
    paper, own = (study.job(name, kind, name, 1) for name in ("paper", "overnight"))
    per_step = [run.cost.flops(run.recompute) * run.recipe.batch_size for run in (paper, own)]
    steps = int(sizes.steps * per_step[0] / 10 / per_step[1])
    first = study.job("overnight", kind, "overnight", steps, save_every=-(-steps // 4))
    curve, files = study.curve(first), [first.job.out]
    for seed in range(1, sizes.runs):
        run = study.job(f"overnight seed {seed}", kind, "overnight", steps, seed=seed)
        files.append(run.train(ProgressBars()).file)
    return curve, files


def sampled_scores(study: AdapterStudy, kind: str, adapters: Sequence[Path | None]) -> np.ndarray:
    """Return mean scores, (2, adapters, images): against their own maps, and other images' maps."""
    each, scores = math.ceil(COMPARISONS[kind].samples / len(adapters)), []
    for sample in range(each * len(adapters)):
        images = study.generate(kind, adapters[sample % len(adapters)], sample)
        scores.append([study.scores(kind, x) for x in (images, images.roll(1, 0))])
    return np.reshape(scores, (each, len(adapters), 2, -1)).mean(0).swapaxes(0, 1)


def compare_recipes(tuning: AdapterStudy, reporting: AdapterStudy) -> None:
    """Print the table and plot the curves. `tuning`'s images give the rates and the curves."""
    rows, panels = [], {}
    for kind in COMPARISONS:
        rate, paper = paper_curve(tuning, kind)
        own, adapters = overnight_runs(tuning, kind)
        sides = ([None], paper_adapters(tuning, kind, rate), adapters)
        scores = [sampled_scores(reporting, kind, side) for side in sides]
        share = str(share_of_gain(*(x[0] for x in scores)))
        about = [
            ("none", 0),
            (f"paper, at {rate:g}", paper[-1].tflop),
            ("overnight", own[-1].tflop),
        ]
        for labels, (matched, others), note in zip(about, scores, ("", "", share), strict=True):
            each = ", ".join(f"{mean:.5g}" for mean in matched.mean(1))
            rows.append([kind, *labels, matched.mean(), each, others.mean(), note])
        start = Point(0, 0, tuning.score(kind, tuning.generate(kind, None)))
        title = f"{kind}: {'F1 within 1 px' if kind == 'canny' else 'MSE'}"
        panels[title] = {"paper": [start, *paper], "overnight": [start, *own]}
    header = ["Kind", "Recipe", "TFLOP", "Score", "Each adapter", "Against other images' maps"]
    print_table([*header, "Share of the gain (95% interval)"], rows)
    plot(panels, tuning.space.states / "recipes.png")


def plot(panels: dict[str, dict[str, list[Point]]], path: Path) -> None:
    """Write each panel's scores against TFLOP."""
    (width, height), font = PANEL, ImageFont.load_default(14)
    image = Image.new("RGB", (width * len(panels), height), "white")
    pen = ImageDraw.Draw(image)
    for index, (title, curves) in enumerate(panels.items()):
        left, right = index * width + MARGIN, (index + 1) * width - MARGIN // 2
        top, bottom = MARGIN, height - MARGIN
        points = [point for curve in curves.values() for point in curve]
        most, highest = max(x.tflop for x in points), max(x.score for x in points)
        pen.line([(left, top), (left, bottom), (right, bottom)], "grey")
        pen.text(((left + right) / 2, top / 2), title, "black", font, anchor="mm")
        pen.text((left - 4, top), f"{highest:.{2 * (highest < 1)}f}", "black", font, anchor="rm")
        pen.text((left - 4, bottom), "0", "black", font, anchor="rm")
        pen.text((right, bottom + 14), f"{most:.0f} TFLOP", "black", font, anchor="rm")
        for row, (name, curve) in enumerate(curves.items()):
            line = [
                (
                    left + x.tflop / most * (right - left),
                    bottom - x.score / highest * (bottom - top),
                )
                for x in curve
            ]
            colour = ("darkorange", "navy")[row]
            pen.line(line, colour, 2)
            pen.text((left + 70 * row, bottom + 30), name, colour, font, anchor="lm")
    image.save(path)
