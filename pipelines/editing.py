"""Editing with no training: a source image's bits stand in for sampled ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ..kernels.bits import log_odds
from ..models.infinity.quantiser import Quantiser, resize
from .stitching import ramp

# AREdit's threshold for keeping a bit.
KEEP_MARGIN = 0.2
# A prompt edit's gate opens between these shares of the prompts' greatest disagreement.
DISAGREEMENT = (0.15, 0.3)
# At full strength, it opens at shares that are this many times lower.
WIDEST = 3
# In padding, each scale fades in from the original over this many of its own cells.
FADE_CELLS = 2


def agreement(quantiser: Quantiser, scale: int, logits: Tensor, bits: Tensor) -> Tensor:
    """Return the probability that the logits give to each of these bits."""
    one = quantiser.unpack(log_odds(logits).sigmoid(), scale)
    return torch.where(bits, one, 1 - one)


def disagreement(quantiser: Quantiser, drops: Sequence[Tensor], strength: float) -> Tensor:
    """Return a gate that is open where a new prompt lowers the source bits' probabilities.

    The drops are squared, since any change of prompt moves all bits a little. Above half
    strength the gate widens, to make room for a new shape.
    """
    maps = (drop.clamp_min(0).square().mean(1, keepdim=True) for drop in drops)
    total = torch.stack([resize(x, quantiser.grid()) for x in maps]).sum(0)
    widening = WIDEST ** max(2 * strength - 1, 0)
    return ramp(widening * total / total.max().clamp_min(1e-9), *DISAGREEMENT)


def depth_into(gate: Tensor) -> Tensor:
    """Return each cell's distance from where a gate is closed."""
    distance = ndimage.distance_transform_edt(gate[0, 0].cpu().numpy())
    return torch.from_numpy(distance).float().to(gate.device)


def keep_margin(drops: Sequence[Tensor], strength: float) -> float:
    """Return the margin of bit keeping: AREdit's at full strength, and more below it.

    It rises toward the largest drops that the new prompt causes, so that it suits a model
    however sure of its bits that is.
    """
    largest = max(float(np.quantile(drop.cpu().numpy(), 0.99)) for drop in drops)
    return KEEP_MARGIN + (1 - strength) * max(largest - KEEP_MARGIN, 0)


@dataclass(frozen=True)
class Edit:
    """What a source image decides.

    `bits` are the source's, per scale. The first `forced` scales are taken whole, and with a gate
    so is a `fraction` of the next. `gate`, on the full latent grid, is 1 where the image may
    change. `confidence` is, per scale, the probability of the source's bits under the source's own
    prompt. A bit is resampled where the new prompt lowers that by more than the `margin`.

    `depth` is each cell's distance into the gate. With it, a scale fades in over its own
    `FADE_CELLS`, since a coarse residual that is cut off sharply leaves a seam.
    """

    bits: Sequence[Tensor] = ()
    forced: int = 0
    fraction: float = 0.0
    gate: Tensor | None = None
    confidence: Mapping[int, Tensor] = field(default_factory=dict)
    margin: float = KEEP_MARGIN
    depth: Tensor | None = None

    def residual(
        self,
        quantiser: Quantiser,
        scale: int,
        sampled: Tensor,
        logits: Tensor,
        ran: Tensor | None = None,
    ) -> Tensor:
        """Return what a scale adds to the latent, after bit keeping and the mask.

        If only some cells `ran`, the others add nothing, or under bit keeping the source's bits.
        """
        if scale in self.confidence:
            source = self.bits[scale]
            drop = self.confidence[scale] - agreement(quantiser, scale, logits, source)
            sampled = torch.where(drop > self.margin, sampled, source)
        if ran is not None:
            idle = self.bits[scale] if scale in self.confidence else 0.5  # Halfway from -1 to 1.
            sampled = torch.where(ran, sampled, idle)
        residual = quantiser.residual(sampled)
        if self.gate is None:
            return residual
        gate = self.gate * (1 - self.fraction) if scale == self.forced else self.gate
        if self.depth is not None:
            gate = gate * ramp(self.depth, 0, FADE_CELLS * gate.shape[-1] / sampled.shape[-1])
        return torch.lerp(quantiser.residual(self.bits[scale]), residual, gate)


NO_EDIT = Edit()
