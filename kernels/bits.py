"""From logits to bits."""

import torch
from torch import Tensor


def log_odds(logits: Tensor) -> Tensor:
    """Return each bit's log-odds of being 1; channel `2j + v` scores value v of bit j."""
    return logits[..., 1::2] - logits[..., ::2]


def bit_probability(logits: Tensor, top_p: float) -> Tensor:
    """Return each bit's probability of being 1, after top-p on that bit alone; 0 is no top-p."""
    probability = log_odds(logits).sigmoid()
    if top_p <= 0:
        return probability
    settled = torch.minimum(probability, 1 - probability) <= 1 - top_p
    return torch.where(settled, probability.round(), probability)
