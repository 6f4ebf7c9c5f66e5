"""A control net with its conditions: from each step to FLUX's residuals."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.pictures import Frame
from ..conditions import ConditionSet
from ..routing import Router
from .control_net import PIXELS_PER_CELL, ControlNet, token_grid
from .residuals import Residuals, Step
from .selector import Candidates, Embedded

# The best policy on a miniature trained under the released selector's rule.
POLICY_WITHOUT_SELECTOR = "content"


class Pass(NamedTuple):
    """One run of the control net: each condition's share of each token, and its weight per row."""

    shares: Tensor
    weight: Tensor


class Guided(NamedTuple):
    """A step's residuals, and the shares that they came from: (conditions, rows, height, width)."""

    residuals: Residuals
    shares: Tensor


def settle_policy(net: ControlNet, conditions: ConditionSet) -> str:
    """Return the policy to run, refusing a condition set that this control net cannot serve."""
    for condition in conditions.conditions:
        net.kind_index(condition.kind)
    if conditions.policy == "sum":
        raise ValueError("The sum policy is for ScaleWeaver adapters. On FLUX choose blend.")
    if conditions.policy == "learned" and net.selector is None:
        raise ValueError("This control net has no trained selector. Choose the policy auto.")
    best = "learned" if net.selector else POLICY_WITHOUT_SELECTOR
    return best if conditions.policy == "auto" else conditions.policy


class Guide:
    """Encodes the hints once, for latents of one size."""

    def __init__(self, net: ControlNet, conditions: ConditionSet, latent: Tensor) -> None:
        self.net = net
        self.settings = conditions
        self.policy = settle_policy(net, conditions)
        self.grid, self.device = token_grid(latent), latent.device
        height, width = (side * PIXELS_PER_CELL for side in latent.shape[-2:])
        frame = Frame((height, width), (height, width))
        self.router = router = Router(conditions.conditions, frame, conditions.patch_size)
        self.kinds = [condition.kind for condition in conditions.conditions]
        self.features = torch.stack(
            [
                net.encode(kind, hint.to(self.device)).expand(router.batch, -1, -1)
                for kind, hint in zip(self.kinds, router.hints, strict=True)
            ]
        )
        # Where no condition acts, the net sees a black map.
        black = latent.new_zeros(1, 3, height, width)
        self.blank = net.encode(self.kinds[router.order[0] if router.order else 0], black)

    def _rows(self, x: Tensor, rows: int) -> Tensor:
        """Repeat per-picture values over a step's rows: the host stacks guidance branches."""
        return x.to(self.device)[:, torch.arange(rows, device=self.device) % self.router.batch]

    def passes(self, step: Step, embedded: Embedded, active: Sequence[bool]) -> list[Pass]:
        """Apply the policy."""
        router, rows, progress = self.router, len(step.latent), 1 - float(step.time[0])
        reach = router.reach(self.grid, active)
        acting = [index for index in router.order if reach[index].any()]
        # A picture whose maps are all blank gets no control.
        present = (reach.amax((2, 3)) > 0).float()
        whole = self._rows(present.amax(0, keepdim=True), rows)[0]
        if self.policy == "learned" and self.net.selector and len(acting) > 1:
            kinds = [self.net.kind_index(self.kinds[index]) for index in acting]
            features, claims = (
                self._rows(x[acting], rows) for x in (self.features, reach * router.weights)
            )
            rounds = self.settings.rounds or self.net.config.rounds
            picks = self.net.selector(
                Candidates(features, kinds, claims), embedded, router.side, rounds
            )
            shares = picks.new_zeros(len(reach), *picks.shape[1:])
            shares[acting] = picks
            return [Pass(shares * self._rows(reach, rows), whole)]
        if self.policy == "blend" and len(acting) > 1:
            weights = present * router.weights[:, :, 0, 0]
            weights = self._rows(weights / weights.sum(0).clamp_min(1e-12), rows)
            return [
                Pass(self._rows(router.led_by(index, reach, progress), rows), weights[index])
                for index in acting
            ]
        shares = router.shares(self.policy, self.grid, progress, active)
        return [Pass(self._rows(shares, rows), whole)]

    def compose(self, shares: Tensor, step: Step) -> Tensor:
        """Return the unified control SP_out, (rows, tokens, 64)."""
        order = self.router.order
        shares = shares[order].flatten(2)[..., None]
        chosen = (shares * self._rows(self.features[order], len(step.latent))).sum(0)
        return chosen + (1 - shares.detach().sum(0)).clamp_min(0) * self.blank

    def __call__(self, step: Step, active: Sequence[bool], strength: float = 1.0) -> Guided | None:
        """Return a step's residuals, or None if no condition acts."""
        if not any(active[index] for index in self.router.order):
            return None
        embedded = self.net.embed(step)
        totals: list[Tensor] = []
        passes = self.passes(step, embedded, active)
        for shares, weight in passes:
            double, single = self.net(step.latent, self.compose(shares, step), embedded)
            parts = [strength * weight[:, None, None] * x for x in (*double, *single)]
            totals = [a + b for a, b in zip(totals, parts, strict=True)] if totals else parts
        mean = torch.stack([p.shares.detach() * p.weight[:, None, None] for p in passes]).sum(0)
        return Guided(Residuals(totals[: len(double)], totals[len(double) :]), mean)
