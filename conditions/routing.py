"""The selection policies that need no weights. FLUX's steps and Infinity's scales both use them."""

from collections.abc import Sequence
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..files.images import digest
from . import selection
from .geometry import Frame
from .kinds import kind_named
from .maps import logger
from .selection import Grid
from .sets import Condition, batch_count

# How far a condition's score falls when it is as far as can be from its best time.
TIMING = 0.75
# Under `alternate`, how much later the finest kind's turns come than evenly spread ones.
LATENESS = 2.0
# A map is partial if, on this grid, it is black over this share of the other maps' detail.
COARSE_GRID, PARTIAL = (8, 8), 0.5


class Moment(NamedTuple):
    """One of a run's steps or scales, and which conditions' ranges hold it.

    `progress` runs from layout (0) to detail (1).
    """

    step: int
    steps: int
    progress: float
    active: Sequence[bool]

    @classmethod
    def evenly(cls, conditions: Sequence[Condition], step: int, steps: int) -> "Moment":
        """Return a moment of a run whose steps are equal shares of it."""
        now = (step + 0.5) / steps
        return cls(step, steps, now, [condition.is_active(now) for condition in conditions])


class Pass(NamedTuple):
    """One run of a control net: each condition's share of each token, and its weight per image."""

    shares: Tensor
    weight: Tensor


def _normalised(weights: Tensor) -> Tensor:
    return weights / weights.sum(0).clamp_min(1e-12)


def only(shares: Tensor, kept: Sequence[int]) -> Tensor:
    """Return the shares of some conditions, and zero for the others."""
    chosen = torch.zeros_like(shares)
    chosen[list(kept)] = shares[list(kept)]
    return chosen


def mean_shares(passes: Sequence[Pass]) -> Tensor:
    """Return each condition's share of each token, over all of a step's passes."""
    return torch.stack([p.shares.detach() * p.weight[:, None, None] for p in passes]).sum(0)


class Router:
    """Decides which condition each token follows.

    Masks and shares are (conditions, batch, height, width), on the CPU.
    """

    def __init__(self, conditions: Sequence[Condition], frame: Frame, patch_size: int = 2) -> None:
        self.conditions = conditions
        self.side = patch_size // 2
        self.hints = [c.fitted(frame) for c in conditions]
        self.masks = [c.fitted_mask(frame) for c in conditions]
        self.batch = batch_count([batch for c in conditions for batch in c.batches])
        painted = [
            hint.amax((1, 2, 3), keepdim=True)[:, 0] > selection.BLACK for hint in self.hints
        ]
        weights = [
            c.weight * any(c.strengths) * shown
            for c, shown in zip(conditions, painted, strict=True)
        ]
        self.weights = self._stack(weights)
        self._fineness = torch.tensor([kind_named(c.kind).fineness for c in conditions])
        self._information: dict[Grid, Tensor] = {}

    def warn_of_cropping(self) -> None:
        """Say which conditions were lost when they were cropped to the output's shape."""
        for c, hint, mask in zip(self.conditions, self.hints, self.masks, strict=True):
            if hint.max() <= selection.BLACK < c.image.max():
                lost = "is blank"
            elif c.mask is not None and mask is not None and mask.max() == 0 < c.mask.max():
                lost = "has an empty mask"
            else:
                continue
            logger.warning(
                "The %s map %s once it is cropped and resized for the model, so it has no effect.",
                *(c.kind, lost),
            )

    def _stack(self, maps: Sequence[Tensor]) -> Tensor:
        return torch.stack([x.expand(self.batch, -1, -1) for x in maps])

    @cached_property
    def order(self) -> list[int]:
        """The conditions that can act, in an order that does not depend on how they were listed."""

        def identity(index: int) -> tuple[Any, ...]:
            c, maps = self.conditions[index], (self.hints[index], self.masks[index])
            sums = [digest(x) for x in maps if x is not None]
            return c.kind, c.weight, c.strengths, c.start, c.end, sums

        usable = [index for index, weight in enumerate(self.weights) if weight.any()]
        return sorted(usable, key=identity) if len(usable) > 1 else usable

    @cached_property
    def _pixels(self) -> list[Tensor]:
        return [selection.pixel_information(hint) for hint in self.hints]

    def strengths(self, moment: Moment) -> Tensor:
        """Return each condition's strength, as (conditions, 1, 1, 1)."""
        values = [c.strength_at(moment.step, moment.steps) for c in self.conditions]
        return torch.tensor(values).view(-1, 1, 1, 1)

    def odds(self, moment: Moment) -> Tensor:
        """Return each condition's claim on a token. One that fades out leaves it to the others."""
        return self.weights * self.strengths(moment) * torch.tensor(moment.active).view(-1, 1, 1, 1)

    def active_masks(self, grid: Grid, moment: Moment) -> Tensor:
        """Return each condition's mask; zero for one that is blank, weightless or inactive."""
        pooled = [
            torch.ones(1, *grid) if mask is None else F.adaptive_avg_pool2d(mask, grid)[:, 0]
            for mask in self.masks
        ]
        return self._stack(pooled) * (self.odds(moment) > 0)

    def shares(self, policy: str, grid: Grid, moment: Moment) -> Tensor:
        """Return each condition's share of each token.

        `auto` is for a net that has seen only whole maps.
        """
        masks = self.active_masks(grid, moment)
        if policy == "sum":
            return masks * self.weights
        if len(self.order) < 2:
            return masks
        if policy == "first":
            return selection.layered(masks, torch.arange(len(masks)).view(-1, 1, 1, 1))
        if policy == "blend":
            return _normalised(masks * self.odds(moment)) * masks.amax(0)
        if policy == "alternate":
            return self.by_turns(masks, moment)
        if policy == "auto":
            # A net that was trained on whole maps reads a partial one's black as empty space.
            mosaic, whole = self.by_content(masks, moment), self.by_turns(masks, moment)
            return torch.where(self.has_partial_maps(moment)[:, None, None], mosaic, whole)
        return self.by_content(masks, moment)

    @cached_property
    def _coarse(self) -> tuple[Tensor, ...]:
        pooled = [F.adaptive_avg_pool2d(pixels, COARSE_GRID) for pixels in self._pixels]
        return tuple(self._stack([x[:, channel] for x in pooled]) for channel in (0, 1))

    def has_partial_maps(self, moment: Moment) -> Tensor:
        """Tell for each image whether a map is black, within its mask, where the others show most.

        A pose is always so, and does not count.
        """
        (detail, painted), masks = self._coarse, self.active_masks(COARSE_GRID, moment)
        detail = masks * detail / detail.sum((2, 3), keepdim=True).clamp_min(1e-12)
        others = masks * (detail.sum(0) - detail)
        hidden = (others * (painted == 0)).sum((2, 3)) > PARTIAL * others.sum((2, 3)) + 1e-6
        return hidden[[c.kind != "pose" for c in self.conditions]].any(0)

    def passes(self, policy: str, grid: Grid, moment: Moment) -> list[Pass]:
        """Return the passes of a net that reads one map. `sum` and `blend` need several."""
        masks = self.active_masks(grid, moment)
        # An image whose maps are all blank gets no control.
        present = (masks.amax((2, 3)) > 0).float()
        acting = [index for index in self.order if present[index].any()]
        if policy == "sum":
            return [Pass(only(masks, [i]), present[i] * self.weights[i, :, 0, 0]) for i in acting]
        if policy == "auto" and moment.steps < len(acting):
            policy = "blend"  # Some map would never get a turn.
        if policy != "blend" or len(acting) < 2:
            return [Pass(self.shares(policy, grid, moment), present.amax(0))] if acting else []
        weights = _normalised(present * self.odds(moment)[:, :, 0, 0])
        return [Pass(self.led_by(index, masks, moment), weights[index]) for index in acting]

    def by_turns(self, masks: Tensor, moment: Moment) -> Tensor:
        """Give each token to the one of its conditions whose turn it is."""
        usual = torch.tensor([fmean(c.strengths) for c in self.conditions]).view(-1, 1, 1, 1)
        odds = ((masks > 0) * self.weights * usual)[self.order]
        lateness = LATENESS ** (2 * self._fineness[self.order] - 1)
        due = selection.next_turns(odds, lateness, moment.step, moment.steps)
        shares = torch.zeros_like(masks)
        shares[self.order] = selection.layered(masks[self.order], due)
        return shares

    def suitability(self, grid: Grid, moment: Moment) -> Tensor:
        """Return how well each map suits each token: by how much it shows, and its timeliness."""
        if grid not in self._information:
            maps = [selection.patch_information(pixels, grid) for pixels in self._pixels]
            self._information[grid] = self._stack(maps)
        timeliness = 1 - TIMING * (self._fineness - moment.progress).abs().view(-1, 1, 1, 1)
        return timeliness * self._information[grid].square()

    def by_content(self, masks: Tensor, moment: Moment) -> Tensor:
        """Give each patch to one condition, the likelier the better it suits the patch."""
        grid = (masks.shape[2], masks.shape[3])
        scores = masks * self.odds(moment) * self.suitability(grid, moment)
        patches = selection.pool_patches(scores[self.order], self.side)
        chosen = selection.draw_by_score(patches, seed=round(moment.progress * 1000))
        shares = torch.zeros_like(masks)
        shares[self.order] = selection.spread_patches(chosen, self.side, grid)
        return shares * masks

    def led_by(self, index: int, masks: Tensor, moment: Moment) -> Tensor:
        """Give one condition all of its mask, and the others what lies outside it."""
        others = masks.index_fill(0, torch.tensor(index), 0)
        shares = self.by_content(others, moment) * (1 - masks[index])
        shares[index] = masks[index]
        return shares
