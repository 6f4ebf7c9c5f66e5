"""Rectified flow, FLUX's objective (PixelPonder's equations 1 and 17), and sampling along it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...conditions.geometry import Size
from ...conditions.sets import ConditionSet
from ...models.pixelponder.control_net import (
    LATENT_CHANNELS,
    PIXELS_PER_CELL,
    STEPS,
    STRENGTH,
    ControlNet,
    SamplingDefaults,
)
from ...models.pixelponder.residuals import Denoiser, Step
from ...pipelines.control_net_runner import ControlNetRunner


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
    runner: ControlNetRunner | None,
    steps: int = STEPS,
    strength: float = STRENGTH,
) -> tuple[Tensor, list[Tensor]]:
    """Sample as the nodes do by default. Return the latent, and the shares of each step."""
    left, shift = (
        torch.linspace(1, 0, steps + 1, device=noise.device),
        math.exp(SamplingDefaults.shift),
    )
    x, shares = noise, []
    for index, (sigma, after) in enumerate(pairwise(shift * left / (shift * left + 1 - left))):
        step = Step(x, sigma.expand(len(x)), *prompt)
        result = (
            runner(step, [True] * len(runner.kinds), strength, (index, steps)) if runner else None
        )
        shares += [result.shares] if result else []
        x = x + (after - sigma) * flux(step, result.residuals if result else None)
    return x, shares


@dataclass(frozen=True)
class FluxParts:
    """A FLUX from the ops, for one run's own use.

    `denoiser` is a `Denoiser` module whose `tensors()` have FLUX's published names. Latents are in
    FLUX's scaled space. `release` takes the text encoders and the VAE off the device. `side` is
    that of the square whose area the control net is to work at.
    """

    name: str
    denoiser: Any
    encode_text: Callable[[str], tuple[Tensor, Tensor]]
    encode: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], Tensor]
    release: Callable[[], None]
    side: int

    def generate(
        self,
        prompt: tuple[Tensor, Tensor],
        canvas: Size,
        seed: int,
        device: torch.device,
        control: tuple[ControlNet, ConditionSet] | None = None,
        steps: int = STEPS,
        strength: float = STRENGTH,
    ) -> Tensor:
        """Return one image."""
        cells = [side // PIXELS_PER_CELL for side in canvas]
        generator = torch.Generator().manual_seed(seed)
        noise = torch.randn(1, LATENT_CHANNELS, *cells, generator=generator).to(device)
        with torch.no_grad():
            runner = ControlNetRunner(*control, noise) if control else None
            on_device = (prompt[0].to(device), prompt[1].to(device))
            latent, _ = euler(self.denoiser.to(device), noise, on_device, runner, steps, strength)
            return self.decode(latent)
