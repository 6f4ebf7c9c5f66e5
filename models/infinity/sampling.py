"""Generation of one picture's latent, scale by scale."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...kernels.bits import bit_probability
from .block import Residual
from .editing import NO_EDIT, Edit
from .guidance import Branch
from .quantiser import Quantiser
from .schedule import Schedule
from .transformer import Infinity, Prompt, Steering
from .window import KeyValues, sampling_cache

MIN_TEMPERATURE = 1e-4
# How many float32 copies of the stream a block holds at its peak, without fused kernels.
LIVE_STREAMS = 6


class ScalePredictor:
    """Runs the transformer on each scale in turn. Its rows are the guidance branches."""

    def __init__(
        self,
        transformer: Infinity,
        quantiser: Quantiser,
        branches: Sequence[Branch],
        device: torch.device,
        steering: Steering | None = None,
    ) -> None:
        self.transformer = transformer
        self.quantiser = quantiser
        self.device = device
        self.steering = steering
        self.prompt = transformer.read([branch.text for branch in branches], device)
        self.weights = torch.tensor([branch.weights for branch in branches], device=device)
        self.lifetimes = [branch.scales for branch in branches]
        config, schedule = transformer.config, quantiser.schedule
        shape = (len(branches), config.heads, config.head_size)
        like = self.prompt.blocks[0].keys
        self.cache = list(sampling_cache(schedule, config.depth, shape, like))
        self.windows = [
            transformer.window(schedule, range(scale, scale + 1), device)
            for scale in range(len(schedule))
        ]

    def advance(self, scale: int, accumulated: Tensor) -> tuple[Residual, Prompt]:
        """Run the blocks on a scale, given the sum of the earlier ones, and fill the cache."""
        rows = sum(lifetime > scale for lifetime in self.lifetimes)
        if rows < len(self.prompt.start):
            self.prompt = self.prompt.first(rows)
            self.cache = [KeyValues(keys[:rows], values[:rows]) for keys, values in self.cache]
        tokens = self.quantiser.tokens(accumulated, scale) if scale else None
        window = self.windows[scale]
        return self.transformer(tokens, self.prompt, window, self.cache, self.steering), self.prompt

    def guide(self, scale: int, x: Residual, prompt: Prompt) -> Tensor:
        """Return the weighted sum of the branches' logits, (1, tokens, 2 · bits)."""
        logits = self.transformer.logits(x, prompt)
        return (logits * self.weights[: len(logits), scale, None, None]).sum(0, keepdim=True)

    def logits(self, scale: int, accumulated: Tensor) -> Tensor:
        """Advance, and return the guided logits."""
        return self.guide(scale, *self.advance(scale, accumulated))


def working_bytes(
    transformer: Infinity, schedule: Schedule, branches: Sequence[Branch], condition_blocks: int
) -> int:
    """Return the memory that sampling needs beside the weights, at most."""
    config, item = transformer.config, transformer.dtype.itemsize
    (kept, total), rows = schedule.starts[-2:], len(branches)
    text = config.depth * max(len(branch.text) for branch in branches)
    stored = rows * ((config.depth - 1) * kept + total + text) + condition_blocks * total
    # The condition stream runs all scales at once.
    live = max(rows * schedule.sizes[-1], total if condition_blocks else 0)
    per_token = config.width * (LIVE_STREAMS * 4 + 4 * item) + 2 * config.hidden * item
    return 2 * stored * config.width * item + live * per_token


def sample(
    predictor: ScalePredictor,
    channels: int,
    temperatures: Sequence[float],
    top_p: float,
    seed: int,
    edit: Edit = NO_EDIT,
) -> Iterator[Tensor]:
    """Yield the accumulated latent after each scale.

    Random numbers are drawn on the CPU, so a seed means the same on every device.
    """
    quantiser, device = predictor.quantiser, predictor.device
    generator = torch.Generator().manual_seed(seed)
    draws = [
        torch.rand(1, channels, *quantiser.grid(scale), generator=generator).to(device)
        for scale in range(len(temperatures))
    ]
    accumulated = torch.zeros(1, channels, *quantiser.grid(), device=device)
    overflowed = torch.zeros((), dtype=torch.bool, device=device)
    for scale, (temperature, draw) in enumerate(zip(temperatures, draws, strict=True)):
        if scale < edit.forced:
            if edit.forced < len(temperatures):
                predictor.advance(scale, accumulated)
            residual = quantiser.residual(edit.bits[scale])
        else:
            logits = predictor.logits(scale, accumulated)
            overflowed |= ~logits.isfinite().all()
            probability = bit_probability(logits / max(temperature, MIN_TEMPERATURE), top_p)
            bits = draw < quantiser.unpack(probability, scale)
            residual = edit.residual(quantiser, scale, bits, logits)
        accumulated = accumulated + residual
        yield accumulated
    if overflowed:
        raise FloatingPointError(
            f"The transformer's output is not finite in {predictor.transformer.dtype}. "
            "Load the model with the precision bf16 or fp32."
        )
