"""The lossy presets. They change the guidance schedule, and how many tokens each scale runs."""

from typing import NamedTuple

# The recipes were published for 13 scales. Other budgets take the same share of theirs.
PUBLISHED_SCALES = 13


class Preset(NamedTuple):
    """Leaves out the last `skipped` scales, and runs one branch on the `unguided` before them.

    That branch is the prompt's if `text_guidance` is 1, and the unconditional one if it is 0.
    `running` holds the share of tokens that run in each of the last scales, skipped or not.
    """

    skipped: int = 0
    unguided: int = 0
    text_guidance: float = 1.0
    running: tuple[float, ...] = ()

    def scales_run(self, scales: int) -> int:
        """Return how many of a budget's scales are not left out."""
        return scales - round(self.skipped * scales / PUBLISHED_SCALES)

    def apply(self, text: list[float], image: list[float]) -> tuple[list[float], list[float]]:
        """Return the text and image guidance of the scales that are to run."""
        unguided = round(self.unguided * len(text) / PUBLISHED_SCALES)
        guided = self.scales_run(len(text)) - unguided
        return text[:guided] + [self.text_guidance] * unguided, image[:guided] + [1.0] * unguided

    def shares(self, scales: int) -> list[float]:
        """Return the share of tokens that run in each of a budget's scales."""
        shares = [1.0] * (PUBLISHED_SCALES - len(self.running)) + list(self.running)
        return [shares[round((i + 1) * PUBLISHED_SCALES / scales) - 1] for i in range(scales)]


SPEEDS = {
    "exact": Preset(),
    # SkipVAR's replacement of the unconditional branch, on the last three scales.
    "skip fine guidance": Preset(unguided=3),
    # The same guidance. The shares lie between LazyVAR's and FastVAR's.
    "sparse": Preset(unguided=3, running=(0.6, 0.4, 0.3, 0.2)),
    # FasterVAR, without its low-rank approximation, on LazyVAR's shares of the tokens.
    "skip fine detail": Preset(skipped=2, unguided=1, text_guidance=0.0, running=(0.2, 0.1, 0, 0)),
}


def preset_for(speed: str, scales: int, forced: int) -> Preset:
    """Return a speed's preset, or `sparse` if it would skip every scale that an edit leaves."""
    running = SPEEDS[speed].scales_run(scales)
    return SPEEDS["sparse" if forced >= running < scales else speed]
