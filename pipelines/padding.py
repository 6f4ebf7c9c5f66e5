"""The padding that outpainting fills: finding it, and continuing the image into it."""

import math
from collections.abc import Callable
from itertools import takewhile
from typing import Any

import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from ..conditions.geometry import Box, Frame, resize_mask
from ..files.images import clean_image

# Padding is flat to within this, so that it may have been through a lossy file.
FLATNESS = 0.02
# The colour that ComfyUI's pad node fills with.
STOCK_GREY = 0.5
# A mask may stop this many pixels short of the padding's end.
SHORTFALL = 3
# It may reach this far past the flat part, which a JPEG's ringing also cuts short: in pixels, and
# as a share of the side.
OVERLAP, OVERLAP_SHARE = 64, 1 / 8
# The fill is computed at distances of this many to the edge's length.
BANDS = 32
# The median's window is this many times the distance from the edge.
TAPER = 4


def _ends_squarely(mask: Tensor, rows: range) -> bool:
    """Tell whether a mask leaves the first of these rows as free as any, as around a rectangle."""
    free = mask[0, 0] < 1
    # The pad node's feathering covers the first row fully.
    return bool(free[rows[:2][-1]].sum() >= 0.9 * free.any(0).sum() > 0)


def _count(rows: range, holds: Callable[[int], Any]) -> int:
    return sum(1 for _ in takewhile(holds, rows))


def _padded_rows(image: Tensor, mask: Tensor, step: int) -> int:
    """Count the rows of padding from the top, with a `step` of 1, or from the bottom, with -1.

    They are masked, and of one colour that ends about where the mask does. So that a plain
    background is not taken for padding, it must end squarely, unless its colour is the pad node's.
    """
    rows = range(mask.shape[-2])[::step]
    colour = clean_image(image[..., rows[0], None, :1])

    def differs(row: int) -> Tensor:
        return (clean_image(image[..., row, None, :]) - colour).abs().amax(1).flatten() > FLATNESS

    if differs(rows[0]).any():
        return 0
    masked = _count(rows, lambda row: mask[..., row, :].min() >= 1 / 3)
    flat = _count(rows[: masked + SHORTFALL + 1], lambda row: not differs(row).any())
    if not (masked and flat <= masked + SHORTFALL and flat < len(rows)):
        return 0
    covered = _count(rows, lambda row: mask[..., row, :].min() == 1)
    if flat + 1 < covered <= min(flat + min(OVERLAP, OVERLAP_SHARE * len(rows)), len(rows) - 1):
        is_square = differs(rows[covered])[mask[0, 0, rows[covered]] < 1].float().mean() > 0.5
        if is_square and _ends_squarely(mask, rows[covered:]):
            return covered
    is_stock = (colour - STOCK_GREY).abs().max() < 1 / 255
    return flat if is_stock or _ends_squarely(mask, rows[flat:]) else 0


def find_original(image: Tensor, mask: Tensor) -> Box | None:
    """Return the box inside an image's padding, if it has any and something there is to stay."""
    views = ((image, mask), (image.mT, mask.mT))
    top, bottom, left, right = (_padded_rows(*view, step) for view in views for step in (1, -1))
    box = Box(top, left, mask.shape[-2] - bottom, mask.shape[-1] - right)
    is_padded = box.size != mask.shape[-2:] and min(box.size) > 0
    return box if is_padded and box.of(mask).min() < 1 else None


def split_mask(mask: Tensor, original: Box) -> tuple[Tensor, Tensor]:
    """Return the padding's mask, and what is painted inside it beyond the pad node's feathering."""
    padding, painted = torch.ones_like(mask), torch.zeros_like(mask)
    original.of(padding).zero_()
    inside = original.of(mask)
    beyond = (inside > inside.amin(-1, keepdim=True)) & (inside > inside.amin(-2, keepdim=True))
    original.of(painted).copy_(inside).mul_(beyond)
    # That feathering is full only in the pixels next to the padding.
    (top, left, bottom, right), (height, width) = original, mask.shape[-2:]
    core = Box(
        top + (top > 0), left + (left > 0), bottom - (bottom < height), right - (right < width)
    )
    core.of(painted).masked_fill_(core.of(mask) == 1, 1)
    return padding, painted


def _continue_upwards(image: Tensor, edge: int) -> None:
    """Fill the rows above an edge with its running median, over a window that widens with distance.

    So a horizon goes on, and an object that touches the edge tapers off instead of streaking.
    """
    line, width = image[0, :, edge], image.shape[-1]
    bands = []
    for distance in torch.linspace(0, edge, math.ceil(edge * BANDS / width) + 1).tolist():
        window = min(round(TAPER * distance), width) | 1
        median = torch.from_numpy(ndimage.median_filter(line.numpy(), window, axes=1))
        # The channels' medians may make a colour that the edge lacks, so take its nearest.
        bands.append(line[:, torch.cdist(median.T, line.T).argmin(1)])
    stacked = torch.stack(bands[::-1], 1)[None]
    image[..., :edge, :] = F.interpolate(
        stacked, (edge, width), mode="bilinear", align_corners=True
    )


def continue_edges(placed: Tensor, padding: Tensor, frame: Frame) -> Tensor:
    """Fill the padding of an image on a canvas from the original's edges."""
    # Resizing has mixed the padding's colour into a pixel or two of the original.
    reach = math.ceil(frame.inner[0] / frame.size[0])
    touched = frame.place(padding, resize_mask)[0, 0].numpy() > 0
    clean = torch.from_numpy(~ndimage.maximum_filter(touched, 2 * reach + 1))
    for _ in range(4):
        placed, clean = placed.rot90(1, (2, 3)), clean.rot90()
        edge, columns = int(clean.any(1).byte().argmax()), clean.any(0).nonzero()
        if edge:
            span = slice(int(columns[0]), int(columns[-1]) + 1)
            _continue_upwards(placed[..., span], edge)
            clean[:edge, span] = True
    return placed.contiguous()
