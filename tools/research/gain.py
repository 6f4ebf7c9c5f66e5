"""How much of one setting's control gain another keeps."""

from typing import NamedTuple

import numpy as np

RESAMPLES = 10_000


class Share(NamedTuple):
    """A share, and the ends of its 95% interval."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return "{:.0%} ({:.0%} to {:.0%})".format(*self)


def share_of_gain(none: np.ndarray, best: np.ndarray, own: np.ndarray) -> Share:
    """Return `own`'s share of `best`'s gain over `none`.

    Each holds scores, (adapters, images). The bootstrap resamples the images, alike for all three,
    and each one's adapters.
    """
    random, tables = np.random.default_rng(0), (none, best, own)

    def weights(count: int) -> np.ndarray:
        return random.multinomial(count, [1 / count] * count, RESAMPLES) / count

    def share(none: np.ndarray, best: np.ndarray, own: np.ndarray) -> np.ndarray:
        return (own - none) / (best - none)

    images = weights(none.shape[1])
    resampled = share(*((weights(len(x)) @ x * images).sum(1) for x in tables))
    return Share(float(share(*(x.mean() for x in tables))), *np.percentile(resampled, [2.5, 97.5]))
