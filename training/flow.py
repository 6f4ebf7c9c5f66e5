"""Rectified flow, FLUX's objective (PixelPonder's equations 1 and 17), and sampling along it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.pictures import Size
from ..models.conditions import ConditionSet
from ..models.ponder.control_net import PIXELS_PER_CELL, STEPS, STRENGTH, ControlNet, MadeFor
from ..models.ponder.guide import Guide
from ..models.ponder.residuals import Denoiser, Step


def flow_loss(
    velocity: Callable[[Step], Tensor], latents: Tensor, context: Tensor, pooled: Tensor
) -> Tensor:
    """Return the squared error of the velocity, at noise levels drawn from a logistic normal."""
    time = torch.randn(len(latents), device=latents.device).sigmoid()
    noise = torch.randn_like(latents)
    noisy = torch.lerp(latents, noise, time.view(-1, 1, 1, 1))
    return F.mse_loss(velocity(Step(noisy, time, context, pooled)).float(), noise - latents)


@torch.no_grad()
def euler(
    flux: Denoiser,
    noise: Tensor,
    prompt: tuple[Tensor, Tensor],
    guide: Guide | None,
    steps: int = STEPS,
) -> tuple[Tensor, list[Tensor]]:
    """Sample at the nodes' default settings. Return the latent, and the shares of each step."""
    left, shift = torch.linspace(1, 0, steps + 1, device=noise.device), math.exp(MadeFor.shift)
    x, shares = noise, []
    for sigma, after in pairwise(shift * left / (shift * left + 1 - left)):
        step = Step(x, sigma.expand(len(x)), *prompt)
        guided = guide(step, [True] * len(guide.kinds), STRENGTH) if guide else None
        shares += [guided.shares] if guided else []
        x = x + (after - sigma) * flux(step, guided.residuals if guided else None)
    return x, shares


@dataclass(frozen=True)
class FluxParts:
    """A FLUX from the host, for one run's own use.

    `denoiser` is a `Denoiser` module whose `tensors()` have FLUX's published names. Latents are in
    FLUX's scaled space. `release` takes the text encoders and the VAE off the device. `side` is
    that of the square whose area the control net is to work at.
    """

    name: str
    denoiser: Any
    read: Callable[[str], tuple[Tensor, Tensor]]
    encode: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], Tensor]
    release: Callable[[], None]
    side: int

    def draw(
        self,
        prompt: tuple[Tensor, Tensor],
        canvas: Size,
        seed: int,
        device: torch.device,
        control: tuple[ControlNet, ConditionSet] | None = None,
    ) -> Tensor:
        """Return one picture."""
        cells = [side // PIXELS_PER_CELL for side in canvas]
        noise = torch.randn(1, 16, *cells, generator=torch.Generator().manual_seed(seed)).to(device)
        with torch.no_grad():
            guide = Guide(*control, noise) if control else None
            on_device = (prompt[0].to(device), prompt[1].to(device))
            return self.decode(euler(self.denoiser.to(device), noise, on_device, guide)[0])
