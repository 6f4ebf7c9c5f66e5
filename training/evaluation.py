"""The papers' protocol: generate from each example's caption and conditions, then measure."""

import csv
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..kernels.pictures import Size
from ..models.atomic import replacing
from ..models.files import write_picture
from ..models.preprocess import DERIVED_KINDS, Estimator, fidelity
from .dataset import Status, check_examples, load_example
from .examples import Example
from .report import SHEET_COLUMNS, markdown_table, save_sheet, ssim

# The names of pyiqa's measures of one picture.
QUALITY = {"CLIP score": "clipscore", "CLIP-IQA": "clipiqa", "MUSIQ": "musiq"}

# Given a caption, each kind's map and a seed, returns a picture of the maps' size.
Drawer = Callable[[str, dict[str, Tensor], int], Tensor]


@torch.no_grad()
def evaluate(
    examples: Sequence[Example],
    kinds: Sequence[str],
    canvas: Size,
    draw: Drawer,
    folder: Path,
    status: Status,
    depth: Estimator | None = None,
    tolerance: int = 1,
    quality: bool = False,
) -> str:
    """Write the pictures, each one's scores, a contact sheet and a table; return the table."""
    if not all(example.picture for example in examples):
        raise ValueError("Evaluation needs pictures to take conditions from, and not only prompts.")
    if folder.exists() and any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty. Choose a new folder for the results.")
    check_examples(examples, kinds, depth is not None, status)
    judges = {}
    if quality:
        import pyiqa

        judges = {name: pyiqa.create_metric(metric) for name, metric in QUALITY.items()}
    measured = [kind for kind in kinds if kind in DERIVED_KINDS and (kind != "depth" or depth)]

    rows, sheet = [], defaultdict(list)
    for index, example in enumerate(examples):
        status("Generating", index, len(examples))
        truth, maps = load_example(example, canvas, kinds, depth=depth)
        picture = draw(example.caption, maps, index)
        row = {}
        for kind in measured:
            result = fidelity(kind, picture, maps[kind], depth=depth, tolerance=tolerance)
            row[f"{kind} {result.measure}"] = result.scores.item()
        row["SSIM"] = ssim(picture, truth)
        for name, judge in judges.items():
            options = {"caption_list": [example.caption]} if name == "CLIP score" else {}
            row[name] = judge(picture, **options).item()
        rows.append(row)
        for name, x in (("generated", picture), ("reference", truth)):
            write_picture(folder / name / f"{index:05}.png", x[0])
        if index < SHEET_COLUMNS:
            for name, x in ({"reference": truth} | maps | {"generated": picture}).items():
                sheet[name].append(x)

    means = {name: statistics.fmean(row[name] for row in rows) for name in rows[0]}
    if quality:
        means["FID"] = float(
            pyiqa.create_metric("fid")(str(folder / "generated"), str(folder / "reference"))
        )
    table = markdown_table(["Pictures", *means], [[len(rows), *means.values()]])
    with replacing(folder / "scores.csv") as partial, partial.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["picture", *rows[0]])
        writer.writeheader()
        writer.writerows({"picture": f"{i:05}.png"} | row for i, row in enumerate(rows))
    (folder / "table.md").write_text(table)
    save_sheet(
        folder / "sheet.jpg", {name: torch.cat(x) for name, x in sheet.items()}, min(canvas[0], 256)
    )
    return table
