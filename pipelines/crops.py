"""The crops that inpainting generates: one around each region of a mask."""

import math
from collections.abc import Callable
from itertools import combinations

import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from ..conditions.geometry import Box, Size
from ..conditions.maps import FAINT

# Each region costs a generation. Past this many, the nearest ones share a crop.
MAX_REGIONS = 8
# The context on each side of a region, unless one is set, as a share of its longer side.
CONTEXT_SHARE = 0.25
# Regions are told apart on a grid with at most this many cells a side.
SEARCH_CELLS = 256


def expanded(box: Box, pixels: int, whole: Size) -> Box:
    """Return a box with a margin, within an image of the size `whole`."""
    top, left = max(box.top - pixels, 0), max(box.left - pixels, 0)
    return Box(top, left, min(box.bottom + pixels, whole[0]), min(box.right + pixels, whole[1]))


def _union(a: Box, b: Box) -> Box:
    return Box(*map(min, a[:2], b[:2]), *map(max, a[2:], b[2:]))


def _overlap(a: Box, b: Box) -> bool:
    return a.top < b.bottom and b.top < a.bottom and a.left < b.right and b.left < a.right


def _with_context(box: Box, context: int, whole: Size) -> Box:
    return expanded(box, context or math.ceil(CONTEXT_SHARE * max(box.size)), whole)


def _painted_boxes(mask: Tensor) -> list[Box]:
    """Return the bounds of a mask's separate parts, joining near ones until they are few."""
    cell = math.ceil(max(mask.shape) / SEARCH_CELLS)
    # Most rows of a large mask are empty, and this finds them faster than pooling.
    if not len(painted := (mask[0, 0].amax(1) > FAINT).nonzero()):
        return []
    first, last = int(painted[0]), int(painted[-1])
    cells = F.max_pool2d(mask[0, :, first : last + 1], cell, ceil_mode=True) > FAINT
    while (found := ndimage.label(cells[0].numpy(), torch.ones(3, 3)))[1] > MAX_REGIONS:
        cells, cell = F.max_pool2d(cells.float(), 2, ceil_mode=True) > 0, 2 * cell
    boxes = []
    for y, x in ndimage.find_objects(found[0]):
        rough = Box(first + cell * y.start, cell * x.start, first + cell * y.stop, cell * x.stop)
        part = rough.of(mask[0, 0])
        rows = rough.top + (part.amax(1) > FAINT).nonzero()
        columns = rough.left + (part.amax(0) > FAINT).nonzero()
        boxes.append(Box(int(rows[0]), int(columns[0]), int(rows[-1]) + 1, int(columns[-1]) + 1))
    return boxes


def find_regions(mask: Tensor, margin: int, context: int) -> list[Box]:
    """Return the boxes that may change. Parts that lie in each other's context share one."""
    whole = (mask.shape[2], mask.shape[3])
    boxes = [expanded(box, margin, whole) for box in _painted_boxes(mask)]

    def are_near(a: Box, b: Box) -> bool:
        return any(_overlap(_with_context(x, context, whole), y) for x, y in ((a, b), (b, a)))

    while pair := next((x for x in combinations(boxes, 2) if are_near(*x)), None):
        boxes = [box for box in boxes if box not in pair] + [_union(*pair)]
    return sorted(boxes)


def crop_around(region: Box, context: int, whole: Size, canvas_for: Callable[[Size], Size]) -> Box:
    """Return a region with its context, widened to the model's nearest shape if it fits."""
    box = _with_context(region, context, whole)
    canvas = canvas_for(box.size)
    factor = max(side / full for side, full in zip(box.size, canvas, strict=True))
    height, width = (min(round(factor * x), limit) for x, limit in zip(canvas, whole, strict=True))
    top = min(max((box.top + box.bottom - height) // 2, 0), whole[0] - height)
    left = min(max((box.left + box.right - width) // 2, 0), whole[1] - width)
    return Box(top, left, top + height, left + width)


def feathered(mask: Tensor, grow: int, feather: int) -> Tensor:
    """Return a mask that is `grow` pixels wider, and then fades to zero over `feather` more."""
    weight = F.threshold(mask, FAINT, 0).numpy()
    ndimage.maximum_filter(weight, 2 * grow + feather + 1, output=weight, axes=(2, 3))
    # Windows of even size are off centre, so the second leans against the first.
    lean = -(feather % 2)
    ndimage.uniform_filter(weight, feather + 1, output=weight, origin=lean, axes=(2, 3))
    # A running sum leaves rounding errors where it should be zero.
    return F.threshold(torch.from_numpy(weight), 1e-6, 0, inplace=True)
