"""The kinds of condition map."""

import colorsys
import re
import zlib
from typing import NamedTuple

from torch import Tensor

from .geometry import Size, resize
from .lines import shrink_lines


class Kind(NamedTuple):
    """A kind of condition map.

    `fineness` runs from layout (0) to detail (1), and `colour` marks it in selection maps. A map
    of `lines` has them light on black; `thin` ones are one pixel wide. One that is `drawn` may
    also come as dark lines on paper, or as strokes on a transparent layer.
    """

    fineness: float
    colour: tuple[float, float, float]
    lines: bool = False
    thin: bool = False
    drawn: bool = False

    def resize(self, image: Tensor, size: Size) -> Tensor:
        """Resize a map of this kind."""
        if self.lines and image.shape[-1] > size[1]:
            return shrink_lines(image, size, self.thin)
        return resize(image, size)


# The first four colours are those of PixelPonder's Figure 4.
KINDS = {
    "canny": Kind(1.0, (1, 0, 0), lines=True, thin=True, drawn=True),
    "pose": Kind(0.0, (0, 0, 1), lines=True),
    "depth": Kind(0.0, (0, 1, 0)),
    "soft_edge": Kind(0.6, (1, 1, 0), lines=True, drawn=True),
    "sketch": Kind(0.7, (1, 0.5, 0), lines=True, drawn=True),
    "blur": Kind(0.2, (0, 1, 1)),
    "grey": Kind(0.8, (0.7, 0.7, 0.7)),
    "palette": Kind(0.0, (1, 0, 1)),
}


# PixelPonder's data and comfyui_controlnet_aux use these names.
ALIASES = {"hed": "soft_edge", "openpose": "pose", "gray": "grey"}
# A kind that users name themselves holds lines if its name has one of these words.
LINE_WORDS = ("line", "scribble", "edge", "sketch", "mlsd")


def kind_named(name: str) -> Kind:
    """Return a built-in kind, or the traits of one that a user's adapter was trained on."""
    if name in KINDS:
        return KINDS[name]
    colour = colorsys.hsv_to_rgb(zlib.crc32(name.encode()) / 2**32, 0.5, 1)
    lines = any(word in name for word in LINE_WORDS)
    return Kind(0.7 if lines else 0.3, colour, lines=lines, drawn=lines)


def parse_kinds(text: str) -> list[str]:
    """Read a list of kinds: built-in ones, or any other names of letters, digits, '_' and '-'."""
    names = re.findall(r"[^\s,;+]+", text.lower())
    if not names or not all(re.fullmatch(r"\w[\w-]{0,39}", name) for name in names):
        raise ValueError(f"Cannot read {text!r} as kinds, such as {', '.join(KINDS)}.")
    return list(dict.fromkeys(ALIASES.get(name, name) for name in names))


def parse_kind(text: str) -> str:
    """Read one kind."""
    kind, *others = parse_kinds(text)
    if others:
        raise ValueError(f"{text!r} names several kinds. Give one, such as {', '.join(KINDS)}.")
    return kind
