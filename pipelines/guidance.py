"""Classifier-free guidance as a weighted sum of branches (ScaleWeaver's equation 3)."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..conditions.sets import spread

PerScale = float | Sequence[float]


class Branch(NamedTuple):
    """One pass of the transformer: its text, whether it sees the conditions, its weights."""

    text: Tensor
    conditioned: bool
    weights: list[float]

    @property
    def scales(self) -> int:
        """How many scales it must run: up to the last at which it has weight."""
        return max((scale + 1 for scale, weight in enumerate(self.weights) if weight), default=0)


def per_scale(value: PerScale, scales: int, name: str) -> list[float]:
    """Return a setting's value at each scale. A list of any length is spread over the scales."""
    values = [value] if isinstance(value, int | float) else list(value)
    if not values:
        raise ValueError(f"{name} has no values.")
    return spread(values, scales)


def guidance_branches(
    text: Tensor, negative: Tensor, text_guidance: Sequence[float], image_guidance: Sequence[float]
) -> list[Branch]:
    """Return the branches that have weight, longest-running first.

    z = base + γ_img · (img − base) + γ · (both − img). With no condition, pass γ_img = 1.
    """
    pairs = list(zip(text_guidance, image_guidance, strict=True))
    branches = [
        Branch(text, True, [gamma for gamma, _ in pairs]),
        Branch(negative, True, [gamma_img - gamma for gamma, gamma_img in pairs]),
        Branch(negative, False, [1 - gamma_img for _, gamma_img in pairs]),
    ]
    return sorted((branch for branch in branches if branch.scales), key=lambda b: -b.scales)
