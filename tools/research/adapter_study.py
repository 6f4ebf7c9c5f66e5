"""Trains adapters on any Infinity and any images, and measures them on unseen ones."""

import json
import statistics
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ponderweaver import InfinityPipeline
from ponderweaver.conditions.preprocess import fidelity, make_condition
from ponderweaver.pipelines.infinity import backbone_files
from ponderweaver.training.api import job_beside
from ponderweaver.training.data.dataset import load_example
from ponderweaver.training.data.survey import survey_data
from ponderweaver.training.loop import Progress
from ponderweaver.training.progress import TrainingCallback
from ponderweaver.training.scaleweaver.job import AdapterJob

from .stage import Workspace


class Point(NamedTuple):
    """A run after some steps: its work so far, and its score on the unseen images."""

    step: int
    tflop: float
    score: float


class AdapterStudy:
    """`photos` holds the folders `train` and `test`. A score is F1 for canny, and otherwise MSE.

    The unseen images are `count` of those in `test`, after the first `skip`.
    """

    def __init__(
        self, space: Workspace, model: str | Path, photos: Path, count: int, skip: int = 0
    ) -> None:
        self.space, self.photos, self.files = space, photos, backbone_files(model)
        self.pipeline = InfinityPipeline.load(self.files)
        canvas = self.pipeline.backbone.canvas_for((1, 1))
        examples = survey_data(photos / "test", (), False, limit=skip + count).examples[skip:]
        if not examples:
            raise ValueError(f"{photos / 'test'} needs more than {skip} images. Lower --images.")
        self.captions = [example.caption for example in examples]
        self.truth = torch.cat([load_example(example, canvas, ())[0] for example in examples])
        self.maps = cache(lambda kind: make_condition(kind, self.truth))

    def generate(self, kind: str, adapter: Path | None, sample: int = 0) -> Tensor:
        """Return an image for each unseen map, by default settings. Each `sample` has new seeds."""
        images, first = [], sample * len(self.captions)
        for index, (caption, hint) in enumerate(zip(self.captions, self.maps(kind), strict=True)):
            pipeline = self.pipeline.with_adapter(adapter, hint) if adapter else self.pipeline
            images.append(pipeline(caption, seed=first + index).tensors)
        return torch.cat(images)

    def scores(self, kind: str, images: Tensor) -> list[float]:
        """Return each image's fidelity to its unseen map."""
        return fidelity(kind, images, self.maps(kind)).scores.tolist()

    def score(self, kind: str, images: Tensor) -> float:
        """Return the images' mean fidelity to the unseen maps."""
        return statistics.fmean(self.scores(kind, images))

    def job(self, name: str, kind: str, recipe: str, steps: int, **settings: Any) -> AdapterJob:
        """Return a run as `ponderweaver train` makes it, but with whole batches in memory."""
        states, steps = self.space.states, max(1, round(steps * self.space.length))
        settings = {"cache": states / "cache", "steps": steps, "micro_batch": 0, **settings}
        job = job_beside(states / f"{kind} {name}.safetensors", self.photos / "train", **settings)
        return AdapterJob(self.files, [kind], job, recipe)

    def curve(self, run: AdapterJob) -> list[Point]:
        """Train, or continue, and return the score at each save."""
        file, (kind,) = run.job.folder / "curve.json", run.kinds
        points = [Point(*x) for x in json.loads(file.read_bytes())] if file.exists() else []
        per_step, study = run.cost.flops(run.recompute) * run.recipe.batch_size / 1e12, self

        class Scorer(TrainingCallback):
            def progress(self, progress: Progress, sample: Tensor | None) -> None:
                if progress.saved:
                    score = study.score(kind, study.generate(kind, run.job.out))
                    points.append(Point(progress.step, per_step * progress.step, score))
                    file.write_text(json.dumps(points))
                    print(run.job.out.stem, points[-1], flush=True)

        if not points or points[-1].step < run.recipe.steps:
            run.train(Scorer())
        return points
