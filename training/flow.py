"""Rectified flow: FLUX's objective (PixelPonder's equations 1 and 17)."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..models.ponder.residuals import Step


def flow_loss(
    velocity: Callable[[Step], Tensor], latents: Tensor, context: Tensor, pooled: Tensor
) -> Tensor:
    """Return the squared error of the velocity, at noise levels drawn from a logistic normal."""
    time = torch.randn(len(latents), device=latents.device).sigmoid()
    noise = torch.randn_like(latents)
    noisy = torch.lerp(latents, noise, time.view(-1, 1, 1, 1))
    return F.mse_loss(velocity(Step(noisy, time, context, pooled)).float(), noise - latents)
