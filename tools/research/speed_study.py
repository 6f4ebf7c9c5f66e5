"""What the presets and 8-bit weights cost on photographs, with the overnight recipe's adapters."""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ponderweaver import InfinityPipeline
from ponderweaver.conditions.measures import psnr
from ponderweaver.models.precision import EIGHT_BIT
from ponderweaver.pipelines.speed import SPEEDS
from ponderweaver.training.report import print_table

from .adapter_study import AdapterStudy
from .gain import share_of_gain

KINDS = ("canny", "grey")
SETTINGS = [*(("fp32", speed) for speed in SPEEDS), *((name, "exact") for name in EIGHT_BIT)]


def compare_speeds(study: AdapterStudy) -> None:
    """Print each setting's PSNR against exact, and its share of exact's control gain."""
    adapters = {kind: study.space.states / f"{kind} overnight.safetensors" for kind in KINDS}
    load = cache(lambda precision: InfinityPipeline.load(study.files, precision=precision))

    @cache
    def images(precision: str, speed: str, kind: str = "") -> Tensor:
        def one(index: int, adapter: Path | None) -> Tensor:
            pipeline = load(precision)
            if adapter:
                pipeline = pipeline.with_adapter(adapter, study.maps(kind)[index])
            return pipeline(study.captions[index], seed=index, speed=speed).tensors

        return torch.cat([one(index, adapters.get(kind)) for index in range(len(study.captions))])

    def row(setting: tuple[str, str]) -> list[object]:
        cells = [*setting, psnr(images(*setting), images(*SETTINGS[0]))]
        for kind in KINDS:
            sets = images(*SETTINGS[0]), images(*SETTINGS[0], kind), images(*setting, kind)
            scores = (np.array([study.scores(kind, x)]) for x in sets)
            cells += [psnr(sets[2], sets[1]), str(share_of_gain(*scores))]
        return cells

    columns = [f"{kind}: {name}" for kind in KINDS for name in ("PSNR", "share of the gain")]
    print_table(["Precision", "Speed", "No adapter: PSNR", *columns], list(map(row, SETTINGS[1:])))
