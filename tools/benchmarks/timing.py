"""Wall-clock timing by stage, of work that may be cut down and scaled back to its real size."""

import contextlib
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

Work = Callable[[], object]
# Seconds by stage.
Stages = dict[str, float]

# The part of a linear layer's output that is computed when products are cut.
TILE_ROWS, TILE_COLUMNS = 512, 1024


def wall_clock(device: torch.device) -> Callable[[], float]:
    """Return a clock that first waits for the device."""

    def now() -> float:
        if device.type != "cpu":
            getattr(torch, device.type).synchronize()
        return time.perf_counter()

    return now


class Meter:
    """Charges a clock's advance to the innermost stage, times the scales of all open stages."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock, self.last = clock, clock()
        self.totals: Stages = defaultdict(float)
        self.stack = [("rest", 1.0)]

    def _charge(self) -> None:
        (stage, scale), now = self.stack[-1], self.clock()
        self.totals[stage] += (now - self.last) * scale
        self.last = now

    @contextlib.contextmanager
    def scaled(self, scale: float, stage: str = "") -> Iterator[None]:
        """Count the time inside `scale` times, for a stage or else for the current one."""
        self._charge()
        outer_stage, outer_scale = self.stack[-1]
        self.stack.append((stage or outer_stage, outer_scale * scale))
        try:
            yield
        finally:
            self._charge()
            self.stack.pop()

    def watch(self, owner: object, method: str, stage: str, scale: float) -> None:
        """Charge every call of an object's method to a stage, `scale` times."""
        setattr(owner, method, self.scaled(scale, stage)(getattr(owner, method)))

    def measure(self, work: Work) -> Stages:
        """Run `work` once, and return its scaled seconds."""
        self.totals, self.last = defaultdict(float), self.clock()
        work()
        self._charge()
        return self.totals.copy()


@contextlib.contextmanager
def cut_products(meter: Meter) -> Iterator[None]:
    """Compute one tile of each linear layer's output, and one head of each attention.

    The meter scales each by its FLOPs. The part is repeated to the full size, untimed, so that
    every norm, cast and copy around the products runs whole. Work with gradients is not cut.
    """
    whole_linear, whole_attention = F.linear, F.scaled_dot_product_attention

    def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        x, rows, columns = input, math.prod(input.shape[:-1]), len(weight)
        if torch.is_grad_enabled() or (rows <= TILE_ROWS and columns <= TILE_COLUMNS):
            return whole_linear(x, weight, bias)
        inputs, weight = x.reshape(rows, -1)[:TILE_ROWS], weight[:TILE_COLUMNS]
        down, across = rows / len(inputs), columns / len(weight)
        with meter.scaled(down * across):
            tile = whole_linear(inputs, weight, None if bias is None else bias[:TILE_COLUMNS])
        with meter.scaled(0):
            tiled = tile.repeat(math.ceil(down), math.ceil(across))[:rows, :columns]
            return tiled.contiguous().view(*x.shape[:-1], columns)

    def attention(
        query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any
    ) -> Tensor:
        if torch.is_grad_enabled() or attn_mask is not None:
            return whole_attention(query, key, value, attn_mask, **options)
        with meter.scaled(query.shape[1]):
            head = whole_attention(query[:, :1], key[:, :1], value[:, :1], **options)
        with meter.scaled(0):
            return torch.empty_like(query).copy_(head)

    with mock.patch.multiple(F, linear=linear, scaled_dot_product_attention=attention):
        yield


def alternate(
    measure: Callable[[Work], Stages], works: Mapping[str, Work], rounds: int
) -> dict[str, list[Stages]]:
    """Measure each work once a round. Every other round runs backwards, to cancel drift."""
    runs: dict[str, list[Stages]] = {name: [] for name in works}
    for index in range(rounds):
        for name in list(works)[:: -1 if index % 2 else 1]:
            runs[name].append(measure(works[name]))
    return runs


class Spread(NamedTuple):
    """The median, the lowest and the highest of some figures."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        """Summarise one figure per round."""
        return cls(statistics.median(values), min(values), max(values))

    def __str__(self) -> str:
        return f"{self.median:.4g} ({self.low:.4g} to {self.high:.4g})"


def total_seconds(runs: Sequence[Stages]) -> list[float]:
    """Return each round's seconds."""
    return [sum(run.values()) for run in runs]


def speed_up(baseline: Sequence[Stages], runs: Sequence[Stages]) -> Spread:
    """Return the ratios of the baseline's time to another side's, round by round."""
    pairs = zip(total_seconds(baseline), total_seconds(runs), strict=True)
    return Spread.of([theirs / ours for theirs, ours in pairs])
