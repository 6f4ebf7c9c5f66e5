"""What the presets and 8-bit weights cost on photographs, with the overnight recipe's adapters."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from ponderweaver import InfinityPipeline
from ponderweaver.conditions.measures import psnr
from ponderweaver.conditions.preprocess import fidelity
from ponderweaver.models.precision import EIGHT_BIT
from ponderweaver.pipelines.speed import SPEEDS
from ponderweaver.training.report import print_table

from .adapter_study import AdapterStudy

KINDS = ("canny", "grey")
SETTINGS = [*(("fp32", speed) for speed in SPEEDS), *((name, "exact") for name in EIGHT_BIT)]
RESAMPLES = 2000


def gain_share(none: Tensor, exact: Tensor, own: Tensor) -> str:
    """Return a share of exact's control gain, with its 95% paired bootstrap interval."""
    picks = torch.randint(
        len(own), (RESAMPLES, len(own)), generator=torch.Generator().manual_seed(0)
    )
    shares = (own - none)[picks].mean(1) / (exact - none)[picks].mean(1)
    low, high = shares.quantile(torch.tensor([0.025, 0.975]))
    return f"{(own - none).mean() / (exact - none).mean():.0%} ({low:.0%} to {high:.0%})"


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
            scores = (fidelity(kind, x, study.maps(kind)).scores for x in sets)
            cells += [psnr(sets[2], sets[1]), gain_share(*scores)]
        return cells

    columns = [f"{kind}: {name}" for kind in KINDS for name in ("PSNR", "share of the gain")]
    print_table(["Precision", "Speed", "No adapter: PSNR", *columns], list(map(row, SETTINGS[1:])))
