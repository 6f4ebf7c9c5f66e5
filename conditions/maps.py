"""Condition maps and masks as people make them, and warnings for those that can have no effect."""

import logging
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..files.images import ImageLike, as_pixels, clean_image, clean_mask, name_of, split_alpha
from . import lines
from .kinds import kind_named, parse_kind
from .preprocess import make_condition
from .selection import BLACK
from .sets import Condition, Preprocessor

INVERSIONS = ("auto", "yes", "no")
# Fainter parts of a mask are taken for noise, such as a JPEG's.
FAINT = 0.02

logger = logging.getLogger("ponderweaver")


def clean_map(kind: str, image: Tensor, invert: str = "auto", name: str = "") -> Tensor:
    """Return a map in its kind's convention, from 1 to 4 channels of any bit depth.

    With `invert` at auto, dark lines on a light background become white on black.
    """
    if invert not in INVERSIONS:
        raise ValueError(f"invert must be one of {', '.join(INVERSIONS)}, not {invert!r}.")
    colours, alpha = split_alpha(image, name or f"{kind} map")
    if not kind_named(kind).drawn:
        colours = 1 - colours if invert == "yes" else colours
        return colours if alpha is None else colours * alpha

    def clean(index: int) -> Tensor:
        drawing = colours[index : index + 1]
        if alpha is not None:
            drawing = lines.flatten_layer(drawing, alpha[index : index + 1])
        if invert != "no" and lines.is_on_paper(drawing):
            return lines.lift_ink(drawing)
        return 1 - drawing if invert == "yes" else drawing

    return torch.cat([clean(index) for index in range(len(colours))])


def _colour_share(image: Tensor) -> float:
    """Return the share of coloured mid-tones, which photographs have and masks and lines lack."""
    step = 1 + min(image.shape[-2:]) // 256
    darkest, brightest = image[..., ::step, ::step].aminmax(dim=1)
    coloured = (brightest - darkest > 0.04) & (brightest > 0.1) & (brightest < 0.9)
    return coloured.float().mean().item()


def painted_mask(image: Tensor, name: str) -> Tensor:
    """Return the painted part of one mask file's pixels, as (1, 1, height, width).

    That is the white part, the strokes of one colour on a transparent layer, or else the
    transparent part, which is how ComfyUI's mask editor saves it.
    """
    colours, alpha = split_alpha(image, name)
    brightness = colours[:, :1] if image.shape[1] < 3 else colours.amax(1, keepdim=True)
    if alpha is not None:
        darkest, brightest = colours[0][:, alpha[0, 0] >= alpha.max() / 2].aminmax(dim=1)
        if (brightest - darkest).max() >= 0.1:
            return 1 - alpha
        if brightest.max() > 0.5:
            return alpha * brightness
        if alpha.max() > 0 and alpha.mean() < 0.5:
            raise ValueError(
                f"{name} is dark paint on a mostly transparent layer, so either part may be the "
                "mask. Save it as white on black."
            )
        return 1 - alpha
    if _colour_share(colours) > 0.2:
        raise ValueError(
            f"{name} is a colour image with no transparent part, so nothing marks what to change. "
            "Paint it in the mask editor, or give a mask that is white on black."
        )
    return brightness


def load_map(kind: str, image: ImageLike, invert: str, is_photograph: bool = False) -> Tensor:
    """Return any form of map, or of the photograph to make it from. Warn if it is blank."""
    name = name_of(image, f"{kind} map")
    pixels = as_pixels(image, name)
    loaded = clean_image(pixels, name) if is_photograph else clean_map(kind, pixels, invert, name)
    if loaded.max() <= BLACK:
        cause = "It shows no person." if kind == "pose" else "Check what made it."
        if kind_named(kind).drawn:
            cause = (
                "If the drawing is on a transparent layer, Load Image has dropped it: connect Load "
                "Image's MASK through Convert Mask to Image instead, or save it on white."
            )
        logger.warning("The %s map is blank, so it has no effect. %s", kind, cause)
    elif not is_photograph and kind_named(kind).drawn and _colour_share(loaded) > 0.5:
        logger.warning(
            "The %s map looks like a photograph. Make a map of it with Preprocess Condition, "
            "--control-from or preprocess=True.",
            kind,
        )
    return loaded


def _binary(mask: Tensor) -> Tensor:
    """Read integers of only 0 and 1, as a segmentation's labels are, as black and white."""
    is_labels = not mask.is_floating_point() and mask.cpu().numpy().max(initial=0) == 1
    return mask.bool() if is_labels else mask


def load_mask(mask: ImageLike | None, if_empty: str = "the map has no effect") -> Tensor | None:
    """Return any form of mask as (batch, 1, height, width). Warn if it is empty."""
    if mask is None:
        return None
    if isinstance(mask, Tensor):
        loaded = clean_mask(_binary(mask))
    else:
        each = [painted_mask(_binary(x), name_of(mask, "mask")) for x in as_pixels(mask).split(1)]
        loaded = each[0] if len(each) == 1 else torch.cat(each)
    if loaded.amax() <= FAINT:
        logger.warning(
            "The mask is empty, so %s. Load Image gives an empty mask until you paint one in the "
            "mask editor. Paint it, or leave the mask out.",
            if_empty,
        )
    return loaded


def load_condition(
    kind: str,
    image: ImageLike,
    *,
    mask: ImageLike | None = None,
    invert: str = "auto",
    preprocess: bool | Preprocessor = False,
    **settings: Any,
) -> Condition:
    """Return a condition for a set. `settings` are its `strength`, `weight`, `start` and `end`.

    With `preprocess`, `image` is a photograph, and the map is made from it at the model's size.
    """
    kind = parse_kind(kind)
    make = partial(make_condition, kind) if preprocess is True else preprocess or None
    hint = load_map(kind, image, invert, bool(make))
    return Condition(kind, hint, mask=load_mask(mask), preprocessor=make, **settings)


def warn_of_empty_range(condition: Condition, moment: str) -> None:
    """Say that a condition's range holds no scale, or no step."""
    logger.warning(
        "The %s map has no effect: its range, from %g to %g, holds no %s. Widen start and end.",
        *(condition.kind, condition.start, condition.end, moment),
    )
