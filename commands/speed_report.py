"""`ponderweaver verify --speed`: what each preset and precision costs on the user's own machine."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..conditions.measures import psnr
from ..models.precision import EIGHT_BIT
from ..pipelines.backbone import BackboneFiles
from ..pipelines.infinity import InfinityPipeline
from ..pipelines.speed import SPEEDS
from ..training.report import print_table

PROMPT = "a red ball and a blue box on a grey background"
SEEDS = range(3)
COLUMNS = ["Precision", "Speed", "Seconds", "Peak GB", "PSNR against exact"]


def _measure(pipeline: InfinityPipeline, speed: str) -> tuple[float, float | str, Tensor]:
    """Return the median seconds of a warm run, its peak GB on a GPU, and the images."""
    on_cuda, seconds, images = pipeline.runtime.device.type == "cuda", [], []
    pipeline(PROMPT, speed=speed)
    if on_cuda:
        torch.cuda.reset_peak_memory_stats()
    for seed in SEEDS:
        began = time.perf_counter()
        images.append(pipeline(PROMPT, seed=seed, speed=speed).tensors)
        seconds.append(time.perf_counter() - began)
    peak = torch.cuda.max_memory_allocated() / 1e9 if on_cuda else "-"
    return statistics.median(seconds), peak, torch.cat(images)


def _rows(files: BackboneFiles, first: str) -> Iterator[list[Any]]:
    exact = None
    for precision in dict.fromkeys([first, *EIGHT_BIT]):
        pipeline = None  # The last precision's models go before the next one's come.
        for speed in SPEEDS:
            print(f"Timing {precision}, {speed}", flush=True)
            try:
                pipeline = pipeline or InfinityPipeline.load(files, precision=precision)
                seconds, peak, images = _measure(pipeline, speed)
            except (ValueError, RuntimeError, FloatingPointError) as error:
                yield [precision, speed, str(error).partition(". ")[0], "-", "-"]
                continue
            exact = images if exact is None and speed == "exact" else exact
            likeness = "-" if exact is None or exact is images else psnr(images, exact)
            yield [precision, speed, seconds, peak, likeness]


def print_speeds(files: BackboneFiles, precision: str) -> None:
    """Print a row for each preset, in a precision and in the 8-bit ones."""
    print_table(COLUMNS, list(_rows(files, precision)))
    print(
        f"Seconds are medians of {len(SEEDS)} seeds, from an encoded prompt to pixels. PSNR is "
        "against the first exact row. One flipped coarse bit gives another image, and a low PSNR."
    )
