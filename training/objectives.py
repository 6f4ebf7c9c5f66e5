"""Infinity's bitwise loss, and ScaleWeaver's use of it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.bits import log_odds
from ..models.infinity.quantiser import Quantiser
from ..models.infinity.schedule import Schedule
from ..models.infinity.transformer import Infinity, Steering

DROPOUT = 0.1
MAX_FLIP_PERCENT = 30


class ScaleBatch(NamedTuple):
    """Pictures of one aspect ratio, as unquantised latents, with each one's text features."""

    quantiser: Quantiser
    latents: Tensor
    texts: Sequence[Tensor]


def scale_weights(schedule: Schedule) -> Tensor:
    """Return the loss weight of one token of each scale. All tokens' weights sum to 1."""
    roots = torch.tensor(schedule.sizes).sqrt()
    return 1 / (roots * roots.sum())


def bitwise_loss(logits: Tensor, targets: Tensor, schedule: Schedule) -> Tensor:
    """Return the cross-entropy per bit, reweighted by scale."""
    odds = log_odds(logits.float())
    losses = F.binary_cross_entropy_with_logits(odds, targets.float(), reduction="none")
    weights = scale_weights(schedule).repeat_interleave(torch.tensor(schedule.sizes))
    return losses.mean(dim=(0, 2)) @ weights.to(losses)


def flip_bits(scale: int, bits: Tensor) -> Tensor:
    """Bitwise self-correction: flip bits at a rate drawn once for the whole batch."""
    rate = torch.randint(MAX_FLIP_PERCENT + 1, ()).item() / 100
    return bits ^ (torch.rand(bits.shape, device=bits.device) < rate)


def teacher_forced_logits(
    transformer: Infinity,
    inputs: Tensor,
    texts: Sequence[Tensor],
    schedule: Schedule,
    steering: Steering | None = None,
) -> Tensor:
    """Return the logits of every scale from one pass."""
    prompt = transformer.read(texts, inputs.device)
    window = transformer.window(schedule, range(len(schedule)), inputs.device)
    return transformer.logits(transformer(inputs, prompt, window, None, steering), prompt)


def next_scale_loss(
    transformer: Infinity, batch: ScaleBatch, steering: Steering | None = None
) -> Tensor:
    """Return the training loss, with self-correction and text dropout."""
    schedule = batch.quantiser.schedule
    inputs, targets = batch.quantiser.teacher_forcing(batch.latents, flip_bits)
    texts = [
        transformer.unconditional(len(text)) if torch.rand(()) < DROPOUT else text
        for text in batch.texts
    ]
    logits = teacher_forced_logits(transformer, inputs, texts, schedule, steering)
    with torch.autocast(logits.device.type, enabled=False):
        return bitwise_loss(logits, targets, schedule)
