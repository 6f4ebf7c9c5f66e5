"""The condition stream: the backbone's own layers, with low-rank terms beside them (equation 4)."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from ..infinity.transformer import Infinity
from ..infinity.window import KeyValues, Window


def low_rank_targets(blocks: int) -> list[str]:
    """Name the stream's layers that have a low-rank term. The last block ends at its keys."""
    layers = ("qkv", "out", "expand", "contract")
    whole = [f"blocks.{block}.{layer}" for block in range(blocks - 1) for layer in layers]
    return ["embed", *whole, f"blocks.{blocks - 1}.qkv"]


class Beside(nn.Module):
    """The sum of a shared layer and a term of its own."""

    def __init__(self, shared: nn.Module, term: nn.Module) -> None:
        super().__init__()
        self.shared = shared
        self.term = term

    def forward(self, x: Tensor) -> Tensor:
        return self.shared(x).add_(self.term(x))


def _twin(block: nn.Module) -> nn.Module:
    """Return a block that calls the same layers, but whose layers can be replaced on their own."""
    twin = copy.copy(block)
    twin._modules = dict(block._modules)
    return twin


class ConditionStream(nn.Module):
    """The backbone's embedding and first blocks. Changes to it never reach the backbone."""

    def __init__(self, backbone: Infinity, blocks: int, text_rows: int) -> None:
        super().__init__()
        self.text_rows = text_rows
        self.embed = backbone.embed
        self.blocks: Any = nn.ModuleList(_twin(block) for block in backbone.blocks[:blocks])

    def add_terms(self, terms: Mapping[str, nn.Module]) -> None:
        """Put each term beside the layer of its name."""
        for name, term in terms.items():
            self.set_submodule(name, Beside(self.get_submodule(name), term))

    def forward(self, backbone: Infinity, tokens: Tensor, window: Window) -> Iterator[KeyValues]:
        """Yield each block's keys and values for a condition's `own_tokens`, from scale 0 on.

        The stream never sees the prompt.
        """
        prompt = backbone.read([backbone.unconditional(self.text_rows)], tokens.device)
        x = backbone.add_levels(self.embed(tokens[:, window.tokens]), window)
        *blocks, last = self.blocks
        for block, text in zip(blocks, prompt.blocks, strict=False):
            x, memory = backbone.run_alone(block, x, text, window)
            yield memory
        memory = backbone.new_memory(len(tokens), window)
        last.remember(x, prompt.blocks[len(blocks)], window, memory)
        yield memory
