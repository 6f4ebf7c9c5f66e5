"""The papers' protocol: generate from each example's caption and conditions, then measure."""

import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..conditions.filters import default_settings
from ..conditions.geometry import Size
from ..conditions.preprocess import DERIVED_KINDS, Estimator, fidelity
from ..files.atomic import replacing
from ..files.images import write_image
from .data.dataset import load_example
from .data.examples import printable
from .data.survey import Status, Survey
from .report import SHEET_COLUMNS, as_code, markdown_table, save_sheet, write_csv
from .similarity import ssim

# The names of pyiqa's measures of one image.
QUALITY = {"CLIP score": "clipscore", "CLIP-IQA": "clipiqa", "MUSIQ": "musiq"}

# Given a caption, each kind's map and a seed, returns an image of the maps' size.
Generator = Callable[[str, dict[str, Tensor], int], Tensor]


@dataclass(frozen=True)
class Protocol:
    """How to measure. `canvas` is the size that the model generates at, and image i has `seed + i`.

    `settings` are recorded with the results.
    """

    canvas: Size
    seed: int = 0
    depth: Estimator | None = None
    tolerance: int = 1
    quality: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)

    def can_measure(self, kind: str) -> bool:
        """Tell whether there is an annotator for a kind."""
        return kind in DERIVED_KINDS and (kind != "depth" or self.depth is not None)

    def scores(self, kind: str, image: Tensor, hint: Tensor) -> dict[str, float]:
        """Return an image's fidelity to a map, by the names of the columns."""
        result = fidelity(kind, image, hint, depth=self.depth, tolerance=self.tolerance)
        scores = {f"{kind} {result.measure}": result.scores.item()}
        if kind == "canny":
            scores["canny F1 exact"] = result.exact.item()
            if self.tolerance != 1:
                scores["canny F1 within 1 px"] = fidelity(kind, image, hint).scores.item()
        return scores


def check_evaluation(survey: Survey, folder: Path) -> None:
    """Refuse data with no images, and a folder that holds earlier results."""
    if not survey.examples[0].image:
        raise ValueError("Evaluation needs images to take conditions from, and not only prompts.")
    if folder.exists() and any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty. Choose a new folder for the results.")


def _notes(survey: Survey, protocol: Protocol) -> Iterator[str]:
    yield "Scored at the generated size, {1}x{0}.".format(*protocol.canvas)
    for kind in survey.kinds:
        if kind == "canny":
            yield f"In canny F1, an edge counts within {protocol.tolerance} px."
        if not protocol.can_measure(kind):
            remedy = " Give a depth model to score them." * (kind == "depth")
            yield f"The {kind} maps are not scored, as there is no annotator for them.{remedy}"
        elif kind not in survey.derived:
            yield (
                f"The {kind} maps were supplied, but the images are scored through PonderWeaver's "
                f'{kind} annotator, which may not be the one that made them. The columns "of '
                'reference" show what the real images score in the same way.'
            )


@torch.no_grad()
def evaluate(
    survey: Survey, generate: Generator, protocol: Protocol, folder: Path, status: Status
) -> str:
    """Write the images, scores, settings, a contact sheet and a table; return the table."""
    check_evaluation(survey, folder)
    judges = {}
    if protocol.quality:
        import pyiqa

        judges = {name: pyiqa.create_metric(metric) for name, metric in QUALITY.items()}

    scores, rows, sheet = [], [], defaultdict(list)
    for index, example in enumerate(survey.examples):
        status("Generating", index, survey.images)
        truth, maps = load_example(example, protocol.canvas, survey.kinds, depth=protocol.depth)
        image = generate(example.caption, maps, protocol.seed + index)
        own: dict[str, float] = {}
        for kind in filter(protocol.can_measure, survey.kinds):
            own |= protocol.scores(kind, image, maps[kind])
            if kind in example.maps:
                real = protocol.scores(kind, truth, maps[kind])
                own |= {f"{name} of reference": score for name, score in real.items()}
        own["SSIM"] = ssim(image, truth)
        for name, judge in judges.items():
            options = {"caption_list": [example.caption]} if name == "CLIP score" else {}
            own[name] = judge(image, **options).item()
        scores.append(own)
        origin = {"source": survey.name(example.files[0]), "seed": protocol.seed + index}
        origin |= {f"{kind} map": survey.name(file) for kind, file in example.maps.items()}
        rows.append({"image": f"{index:05}.png"} | own | origin | {"caption": example.caption})
        for name, x in (("generated", image), ("reference", truth)):
            write_image(folder / name / f"{index:05}.png", x[0])
        if index < SHEET_COLUMNS:
            for name, x in ({"reference": truth} | maps | {"generated": image}).items():
                sheet[name].append(x)

    write_csv(folder / "scores.csv", rows)
    side = min(protocol.canvas[0], 256)
    save_sheet(folder / "sheet.jpg", {name: torch.cat(x) for name, x in sheet.items()}, side)
    means = {name: statistics.fmean(own[name] for own in scores) for name in scores[0]}
    if protocol.quality:
        folders = (str(folder / name) for name in ("generated", "reference"))
        means["FID"] = float(pyiqa.create_metric("fid")(*folders))
    return _write_summary(survey, protocol, means, folder)


def _write_summary(
    survey: Survey, protocol: Protocol, means: dict[str, float], folder: Path
) -> str:
    table = markdown_table(["Images", *means], [[survey.images, *means.values()]])
    table += "\n" + "".join(f"- {note}\n" for note in _notes(survey, protocol))
    settings = {**protocol.settings, "height": protocol.canvas[0], "width": protocol.canvas[1]}
    settings["annotators"] = {
        k: default_settings(k) for k in survey.kinds if protocol.can_measure(k)
    }
    settings["supplied_maps"] = [kind for kind in survey.kinds if kind not in survey.derived]
    listed = markdown_table(["Setting", "Value"], [[k, as_code(x)] for k, x in settings.items()])
    files = {"table.md": f"{table}\n{listed}", "settings.json": json.dumps(settings, indent=2)}
    for name, text in files.items():
        with replacing(folder / name) as partial:
            partial.write_text(printable(text), encoding="utf-8")
    return table
