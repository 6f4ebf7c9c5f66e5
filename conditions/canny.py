"""Canny edges, equal to OpenCV's pixel for pixel.

OpenCV is not a dependency: its several PyPI packages overwrite one another's files, so installing
one can break the other node packs in the same environment.
"""

import numpy as np
from scipy import ndimage

# tan(22.5°) in 15-bit fixed point, which is how OpenCV sorts gradients into four directions.
_TAN = 13573
# A strip of this many rows stays in the CPU's cache, whatever the image's height.
STRIP = 32


def _gradients(padded: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return Sobel's dx, dy and their L1 size, in each inner pixel's steepest channel."""
    padded = padded.astype(np.int16)
    across, down = padded[:, :, 2:] - padded[:, :, :-2], padded[:, 2:] - padded[:, :-2]
    across = across[:, :-2] + 2 * across[:, 1:-1] + across[:, 2:]
    down = down[:, :, :-2] + 2 * down[:, :, 1:-1] + down[:, :, 2:]
    steepest, *others = np.stack([across, down, np.abs(across) + np.abs(down)], 1)
    for other in others:
        steepest += (other[2] > steepest[2]) * (other - steepest)
    return tuple(steepest)


def _peaks(dx: np.ndarray, dy: np.ndarray, around: np.ndarray) -> np.ndarray:
    """Return where a gradient is the largest along its direction. `around` is its size, padded."""

    def neighbour(row: int, column: int) -> np.ndarray:
        return around[1 + row :, 1 + column :][: dx.shape[0], : dx.shape[1]]

    size, run, rise = neighbour(0, 0), np.abs(dx).astype(np.int32), np.abs(dy).astype(np.int32)
    level, upright = rise << 15 < run * _TAN, rise << 15 > run * (_TAN + (1 << 16))
    diagonal, opposed = ~(level | upright), (dx ^ dy) < 0
    return (
        level & (size > neighbour(0, -1)) & (size >= neighbour(0, 1))
        | upright & (size > neighbour(-1, 0)) & (size >= neighbour(1, 0))
        | diagonal & opposed & (size > neighbour(-1, 1)) & (size > neighbour(1, -1))
        | diagonal & ~opposed & (size > neighbour(-1, -1)) & (size > neighbour(1, 1))
    )


def canny_edges(pixels: np.ndarray, low: float, high: float) -> np.ndarray:
    """Return the boolean edges of uint8 (channels, height, width) pixels."""
    (height, width), (low, high) = pixels.shape[1:], sorted((low, high))
    padded = np.pad(np.ascontiguousarray(pixels), ((0, 0), (1, 1), (1, 1)), mode="edge")
    dx, dy = np.empty((2, height, width), np.int16)
    around, peak = np.zeros((height + 2, width + 2), np.int16), np.empty((height, width), bool)
    size, tops = around[1:-1, 1:-1], range(0, height, STRIP)
    strips = [(slice(top, top + STRIP), slice(top, top + STRIP + 2)) for top in tops]
    for rows, with_margin in strips:
        dx[rows], dy[rows], size[rows] = _gradients(padded[:, with_margin])
    for rows, with_margin in strips:
        peak[rows] = _peaks(dx[rows], dy[rows], around[with_margin]) & (size[rows] > low)

    chains, count = ndimage.label(peak, np.ones((3, 3)))
    strong = np.zeros(count + 1, bool)
    strong[chains[peak & (size > high)]] = True
    return strong[chains]
