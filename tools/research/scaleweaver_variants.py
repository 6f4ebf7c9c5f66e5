"""The paper's other ways to inject a condition. They exist only for comparison."""

from typing import Any

import torch
from torch import Tensor, nn

from ponderweaver.models.infinity.block import AttentionHook
from ponderweaver.models.infinity.quantiser import Quantiser
from ponderweaver.models.infinity.scale_range import ScaleRange
from ponderweaver.models.infinity.transformer import BlockHooks
from ponderweaver.training.scaleweaver.objective import AdapterObjective


class WithoutZeroProjection(AdapterObjective):
    """Adds what the queries read of the condition as it is."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.zero = nn.ModuleList(nn.Identity() for _ in self.zero)


class LastBlocks(AdapterObjective):
    """The condition stream runs through every block, and the image reads it in the last half."""

    def hooks(self, conditions: Tensor, quantiser: Quantiser, span: ScaleRange) -> BlockHooks:
        everywhere, half = super().hooks(conditions, quantiser, span), len(self.zero) // 2
        return lambda block, span: everywhere(block, span) if block >= half else None


class SpatialAddition(AdapterObjective):
    """Each token gets the projected value of the condition's token at its own place."""

    def hooks(self, conditions: Tensor, quantiser: Quantiser, span: ScaleRange) -> BlockHooks:
        kv_caches = self.stream(self.backbone, quantiser.condition_tokens(conditions), span)
        added = [
            zero(kv[1].transpose(1, 2).flatten(2))
            for zero, kv in zip(self.zero, kv_caches, strict=True)
        ]
        return lambda block, _: (lambda _, x: x + added[block]) if block < len(added) else None


class MultiModalAttention(WithoutZeroProjection):
    """Both streams attend to both, in one softmax, so the two run side by side."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        for block in self.backbone.blocks:
            block.register_forward_pre_hook(lambda _, inputs: setattr(self, "kv", inputs[3]))

    def hooks(self, conditions: Tensor, quantiser: Quantiser, span: ScaleRange) -> BlockHooks:
        backbone = self.backbone
        prompt = backbone.prepare_text(
            [backbone.unconditional(self.config.text_rows)], conditions.device
        )
        tokens = quantiser.condition_tokens(conditions)[:, span.tokens]
        states = [backbone.add_levels(self.stream.word_embed(tokens), span)]
        later = span.levels[:, None] < span.levels.repeat(2)
        mask = torch.where(later, -1e4, 0.0).to(backbone.dtype)

        def hook_of(block: int) -> AttentionHook:
            def hook(query: Tensor, _: Tensor) -> Tensor:
                kv_caches: Any = (self.kv, backbone.new_kv(len(query), span))

                def joint(query: Tensor, _: Tensor | None = None) -> Tensor:
                    keys, values = torch.cat(kv_caches, dim=3)
                    return backbone.attention(query, keys, values, mask)

                own = self.stream.blocks[block]
                states.append(own(states[-1], prompt.blocks[block], span, kv_caches[1], joint))
                return joint(query)

            return hook

        return lambda block, _: hook_of(block) if block < self.config.blocks else None
