"""Training a PixelPonder control net against a frozen FLUX that is passed in."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..models.conditions import ConditionSet
from ..models.host import STANDALONE, Host
from ..models.ponder.control_net import ControlNet, ControlNetConfig
from ..models.ponder.guide import Guide
from ..models.ponder.loading import control_net_key
from ..models.ponder.residuals import Denoiser, Step
from .flow import flow_loss

# The paper trains each batch on three of its four kinds.
KINDS_PER_BATCH = 3


class PonderBatch(NamedTuple):
    """Clean latents in FLUX's scaled space, their prompts, and one map per picture of each kind."""

    latents: Tensor
    context: Tensor
    pooled: Tensor
    conditions: ConditionSet


@torch.no_grad()
def new_control_net(
    config: ControlNetConfig,
    flux: Mapping[str, Tensor],
    dtype: torch.dtype,
    host: Host = STANDALONE,
) -> ControlNet:
    """Return a control net that starts as a copy of FLUX's first blocks, with zeroed outputs."""
    net = ControlNet(config, dtype, host)
    for module in net.modules():
        if isinstance(module, nn.Conv2d):
            # Torch's default would fade a hint to nothing over eight layers.
            nn.init.kaiming_normal_(module.weight)
    zeroed: list[nn.Module] = [net.outputs, net.guidance_in[-1]]
    if net.selector:
        zeroed += [net.selector.score, net.selector.composed_score]
    for parameter in nn.ModuleList(zeroed).parameters():
        parameter.zero_()
    for key, parameter in net.named_parameters():
        if control_net_key(key) in flux:
            parameter.copy_(flux[control_net_key(key)])
    return net


class PonderObjective(nn.Module):
    """Equation 17: the flow loss of FLUX with the control net's residuals."""

    def __init__(
        self,
        net: ControlNet,
        flux: Denoiser,
        guide: Callable[[ControlNet, ConditionSet, Tensor], Guide] = Guide,
    ) -> None:
        super().__init__()
        self.net = net.train()
        self.flux = flux
        self.guide = guide

    def forward(self, batch: PonderBatch) -> Tensor:
        guide = self.guide(self.net, batch.conditions, batch.latents)

        def velocity(step: Step) -> Tensor:
            guided = guide(step, [True] * len(batch.conditions.conditions))
            if guided is None:
                # Every map is blank, so there is nothing to learn.
                return self.flux(step) + 0 * guide.blank.sum()
            return self.flux(step, guided.residuals)

        return flow_loss(velocity, batch.latents, batch.context, batch.pooled)
