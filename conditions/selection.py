"""Choosing one condition per patch. Scores and shares are (conditions, batch, height, width)."""

import torch
import torch.nn.functional as F
from torch import Tensor

Grid = tuple[int, int]

# A pixel no brighter than this is black; JPEG noise stays below it.
BLACK = 0.02
# What a flat but painted patch, and an empty one, count for beside a patch of average detail.
PAINTED, EMPTY = 0.25, 0.02
# A map of this many pixels is averaged over blocks once, not pixel by pixel at every scale.
LARGE_MAP, BLOCK = 512 * 512, 4


def pixel_information(hint: Tensor) -> Tensor:
    """Return (batch, 2, rows, columns): the contrast of each small block, and its painted share."""
    padded = F.pad(hint, (0, 1, 0, 1), mode="replicate")
    contrast = (padded[..., 1:, :-1] - hint).abs() + (padded[..., :-1, 1:] - hint).abs()
    pixels = torch.stack([contrast.amax(1), (hint.amax(1) > BLACK).float()], dim=1)
    return F.avg_pool2d(pixels, BLOCK if hint[0, 0].numel() >= LARGE_MAP else 1)


def patch_information(pixels: Tensor, grid: Grid) -> Tensor:
    """Return (batch, height, width). Detail is relative to the map's own, so sparse maps count."""
    detail, painted = F.adaptive_avg_pool2d(pixels, grid).unbind(1)
    typical = detail.square().mean((1, 2), keepdim=True).sqrt().clamp_min(1e-3)
    return detail / typical + PAINTED * painted + EMPTY


def pool_patches(scores: Tensor, side: int) -> Tensor:
    """Average over patches of `side` x `side` tokens. Patches at the far edges may be smaller."""
    return F.avg_pool2d(scores, side, ceil_mode=True)


def spread_patches(shares: Tensor, side: int, grid: Grid) -> Tensor:
    """Give each token its patch's value."""
    return shares.repeat_interleave(side, -2).repeat_interleave(side, -1)[..., : grid[0], : grid[1]]


def winners(scores: Tensor) -> Tensor:
    """Return 1 for each patch's highest score, and nothing for a patch that scores 0 throughout."""
    return torch.zeros_like(scores).scatter(0, scores.argmax(0, keepdim=True), 1.0) * (scores > 0)


def draw_by_score(scores: Tensor, seed: int) -> Tensor:
    """Pick each patch's condition with probability in proportion to its score.

    So a weak condition keeps a share. All images of a batch get the same draw.
    """
    generator = torch.Generator().manual_seed(seed)
    waits = torch.empty(len(scores), 1, *scores.shape[2:]).exponential_(generator=generator)
    return winners(scores / waits.clamp_min(1e-9).to(scores))


def layered(masks: Tensor, ranks: Tensor) -> Tensor:
    """Give each token to its conditions from the lowest rank up, each as far as its mask goes."""
    order = ranks.expand_as(masks).argsort(dim=0, stable=True)
    filled = masks.gather(0, order).cumsum(0).clamp_max(1)
    return torch.zeros_like(masks).scatter(0, order, filled.diff(dim=0, prepend=0 * filled[:1]))


def next_turns(odds: Tensor, lateness: Tensor, step: int, steps: int) -> Tensor:
    """Return when each condition's next turn is due, as a token's conditions take turns.

    A condition gets steps in proportion to its `odds`. They are spread over the run: towards its
    start for a `lateness` below 1, and towards its end above 1.
    """
    distinct, tokens = odds.flatten(1).unique(dim=1, return_inverse=True)
    counts = (steps * distinct / distinct.sum(0).clamp_min(1e-30))[:, None]
    turns = torch.arange(step + 1)[:, None] + 0.5
    due = (turns / counts) ** (1 / lateness.view(-1, 1, 1))
    past = due.flatten(0, 1).argsort(dim=0, stable=True)[:step]
    return (
        due.flatten(0, 1).scatter(0, past, torch.inf).view_as(due).amin(1)[:, tokens].view_as(odds)
    )


def most_confident(confidence: Tensor, taken: Tensor, count: int) -> Tensor:
    """Mark the `count` most confident patches not yet taken; both are (batch, height, width)."""
    ranked = confidence.masked_fill(taken, -1).flatten(1)
    best = ranked.argsort(dim=1, descending=True, stable=True)[:, :count]
    return torch.zeros_like(taken).flatten(1).scatter(1, best, True).view_as(taken) & ~taken
