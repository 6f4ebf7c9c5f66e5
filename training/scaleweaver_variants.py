"""The paper's other ways to inject a condition. They exist only for comparison."""

from typing import Any

import torch
from torch import Tensor, nn

from ..models.infinity.block import Reading
from ..models.infinity.quantiser import Quantiser
from ..models.infinity.transformer import Steering
from ..models.infinity.window import Window
from .scaleweaver import AdapterObjective


class WithoutZeroProjection(AdapterObjective):
    """Adds what the queries read of the condition as it is."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.zero = nn.ModuleList(nn.Identity() for _ in self.zero)


class LastBlocks(AdapterObjective):
    """The condition stream runs through every block, and the image reads it in the last half."""

    def steering(self, conditions: Tensor, quantiser: Quantiser, window: Window) -> Steering:
        everywhere, half = super().steering(conditions, quantiser, window), len(self.zero) // 2
        return lambda block, window: everywhere(block, window) if block >= half else None


class SpatialAddition(AdapterObjective):
    """Each token gets the projected value of the condition's token at its own place."""

    def steering(self, conditions: Tensor, quantiser: Quantiser, window: Window) -> Steering:
        memories = self.stream(self.backbone, quantiser.own_tokens(conditions), window)
        added = [
            zero(memory.values.transpose(1, 2).flatten(2))
            for zero, memory in zip(self.zero, memories, strict=True)
        ]
        return lambda block, _: (lambda _, x: x + added[block]) if block < len(added) else None


class MultiModalAttention(WithoutZeroProjection):
    """Both streams attend to both, in one softmax, so the two run side by side."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        for block in self.backbone.blocks:
            block.register_forward_pre_hook(lambda _, inputs: setattr(self, "memory", inputs[3]))

    def steering(self, conditions: Tensor, quantiser: Quantiser, window: Window) -> Steering:
        backbone = self.backbone
        prompt = backbone.read([backbone.unconditional(self.config.text_rows)], conditions.device)
        tokens = quantiser.own_tokens(conditions)[:, window.tokens]
        states = [backbone.add_levels(self.stream.embed(tokens), window)]
        later = window.levels[:, None] < window.levels.repeat(2)
        mask = torch.where(later, -1e4, 0.0).to(backbone.dtype)

        def reading_of(block: int) -> Reading:
            def reading(query: Tensor, _: Tensor) -> Tensor:
                memories: Any = (self.memory, backbone.new_memory(len(query), window))

                def joint(query: Tensor, _: Tensor | None = None) -> Tensor:
                    keys, values = (torch.cat(x, dim=2) for x in zip(*memories, strict=True))
                    return backbone.attention(query, keys, values, mask)

                own = self.stream.blocks[block]
                states.append(own(states[-1], prompt.blocks[block], window, memories[1], joint))
                return joint(query)

            return reading

        return lambda block, _: reading_of(block) if block < self.config.blocks else None
