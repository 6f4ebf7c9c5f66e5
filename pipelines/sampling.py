"""Generation of one image's latent, scale by scale."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..kernels.bits import bit_probability
from ..models.infinity.block import Residual
from ..models.infinity.quantiser import Quantiser
from ..models.infinity.scale_range import ScaleRange
from ..models.infinity.sparse_range import SparseRange, TokenPlaces
from ..models.infinity.transformer import BlockHooks, Infinity
from .editing import NO_EDIT, Edit
from .guidance import Branch
from .kv_cache import SamplingKVCache
from .sparsity import Sparsity
from .style import StyleShift

MIN_TEMPERATURE = 1e-4


class ScalePredictor:
    """Runs the transformer on each scale in turn. Its batch is the guidance branches.

    With two `streams`, a plain and a styled one, each branch is listed twice in a row.
    """

    def __init__(
        self,
        transformer: Infinity,
        quantiser: Quantiser,
        branches: Sequence[Branch],
        device: torch.device,
        hooks: BlockHooks | None = None,
        offloaded: bool = False,
        streams: int = 1,
        sparsity: Sparsity | None = None,
    ) -> None:
        self.transformer = transformer
        self.quantiser = quantiser
        self.device = device
        self.hooks = hooks
        self.streams = streams
        self.text = transformer.prepare_text([branch.text for branch in branches], device)
        self.weights = torch.tensor([branch.weights for branch in branches], device=device)
        self.lifetimes = [branch.scales for branch in branches]
        # With a lossy preset, the branches end before the schedule does.
        self.scales, schedule = max(self.lifetimes), quantiser.schedule
        self.sparsity = sparsity or Sparsity(quantiser, [1] * self.scales, device)
        sizes = self.sparsity.sizes
        self.cache = SamplingKVCache(transformer, sizes, len(branches), device, offloaded)
        self.spans = [self._span(range(scale, scale + 1)) for scale in range(self.scales)]
        self.places = TokenPlaces(schedule, device) if self.sparsity.priorities else None

    def _span(self, scales: range) -> ScaleRange:
        return self.transformer.span(self.quantiser.schedule, scales, self.device)

    def run(self, span: ScaleRange, tokens: Tensor | None) -> Residual:
        """Run the blocks on a span's input tokens, and fill the cache."""
        batch = sum(lifetime > span.scales.start for lifetime in self.lifetimes)
        if batch < len(self.text.start):
            self.text = self.text.first(batch)
        cache, paired = self.cache.blocks(batch, span), self.streams > 1
        if paired and tokens is not None:
            tokens = tokens.repeat(batch // len(tokens), 1, 1)
        return self.transformer(tokens, self.text, span, cache, self.hooks, paired)

    def force(self, latents: Sequence[Tensor]) -> None:
        """Fill the cache for the leading scales, given the accumulated latent before each.

        Their inputs are all known, so one pass takes as many tokens as the largest scale has.
        """
        starts, most, first = self.quantiser.schedule.starts, max(self.sparsity.sizes), 0
        for stop in range(1, len(latents) + 1):
            if stop == len(latents) or starts[stop + 1] - starts[first] > most:
                inputs = [self.quantiser.tokens(latents[s], s) for s in range(first, stop) if s]
                self.run(self._span(range(first, stop)), torch.cat(inputs, 1) if inputs else None)
                first = stop

    def guide(self, scale: int, x: Residual) -> Tensor:
        """Return the weighted sum of the branches' logits, (streams, tokens, 2 · bits)."""
        logits = self.transformer.logits(x, self.text)
        weighted = logits * self.weights[: len(logits), scale, None, None]
        return weighted.unflatten(0, (-1, self.streams)).sum(0)

    def logits(self, scale: int, accumulated: Tensor, chosen: Tensor | None = None) -> Tensor:
        """Run a scale, given the sum of the earlier ones, and return the guided logits.

        If only some tokens are `chosen`, the logits of the others are zero.
        """
        tokens = self.quantiser.tokens(accumulated, scale) if scale else None
        if chosen is None or tokens is None or self.places is None:
            return self.guide(scale, self.run(self.spans[scale], tokens))
        start = sum(self.sparsity.sizes[:scale])
        span = SparseRange(self.spans[scale], chosen, start, self.places)
        logits = self.guide(scale, self.run(span, tokens[:, span.order]))
        whole = logits.new_zeros(len(logits), tokens.shape[1], logits.shape[2])
        whole[:, span.order] = logits
        return whole


def sample(
    predictor: ScalePredictor,
    channels: int,
    temperatures: Sequence[float],
    top_p: float,
    seed: int,
    edit: Edit = NO_EDIT,
    style: StyleShift | None = None,
) -> Iterator[Tensor]:
    """Yield the accumulated latent after each scale; with a style, the styled stream's.

    Random numbers are made on the CPU, so a seed means the same on every device.
    """
    quantiser, device = predictor.quantiser, predictor.device
    generator = torch.Generator().manual_seed(seed)
    noises = [
        torch.rand(1, channels, *quantiser.grid(scale), generator=generator).to(device)
        for scale in range(len(temperatures))
    ]
    accumulated = torch.zeros(predictor.streams, channels, *quantiser.grid(), device=device)
    overflowed = torch.zeros((), dtype=torch.bool, device=device)
    latents: list[Tensor] = []
    for scale, (temperature, noise) in enumerate(zip(temperatures, noises, strict=True)):
        if scale < edit.forced:
            latents.append(accumulated)
            if scale + 1 == edit.forced < predictor.scales:
                predictor.force(latents)
            accumulated = accumulated + quantiser.residual(edit.bits[scale])
        elif scale < predictor.scales:
            chosen = predictor.sparsity.choose(scale, accumulated)
            logits = predictor.logits(scale, accumulated, chosen)
            overflowed |= ~logits.isfinite().all()
            probability = bit_probability(logits / max(temperature, MIN_TEMPERATURE), top_p)
            bits = noise < quantiser.unpack(probability, scale)
            if style:
                bits = style.keep_layout(quantiser, scale, bits, logits)
            ran = None if chosen is None else predictor.sparsity.cells(scale, chosen)
            accumulated = accumulated + edit.residual(quantiser, scale, bits, logits, ran)
        elif edit.gate is not None:
            # A preset skips this scale, but what is kept of the source needs its detail.
            accumulated = accumulated + (1 - edit.gate) * quantiser.residual(edit.bits[scale])
        if style and scale == style.scale:
            accumulated = style.apply(accumulated, edit.gate)
        yield accumulated[-1:]
    if overflowed:
        raise FloatingPointError(
            f"The transformer's output is not finite in {predictor.transformer.dtype}. "
            "Load the model with the precision bf16 or fp32."
        )
