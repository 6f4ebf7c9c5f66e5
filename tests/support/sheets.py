"""Reading a selection sheet back into its maps."""

import torch
import torch.nn.functional as F
from scipy import ndimage

from ponderweaver.conditions.selection_sheet import BACKGROUND, FONT_SIZE

SIDE = 64


def panels(sheet):
    """Return the maps of a channels-first sheet, in reading order, as (maps, 3, SIDE, SIDE)."""
    assert len(sheet) == 1
    drawn = ((255 * sheet[0]).round() != torch.tensor(BACKGROUND)[:, None, None]).any(0)
    boxes = ndimage.find_objects(ndimage.label(drawn)[0])
    whole = [sheet[..., box[0], box[1]] for box in boxes if drawn[box].all()]
    maps = [F.interpolate(x, SIDE, mode="nearest-exact") for x in whole if x.shape[3] > FONT_SIZE]
    return torch.cat(maps) if maps else torch.zeros(0, 3, SIDE, SIDE)


def image_panels(image):
    """Return the maps of a sheet that is an IMAGE, with their channels last."""
    return panels(image.movedim(-1, 1)).movedim(1, -1)


def colours(maps):
    """Return the colours in channels-first maps."""
    return {tuple(pixel) for pixel in maps.movedim(-3, -1).reshape(-1, 3).unique(dim=0).tolist()}
