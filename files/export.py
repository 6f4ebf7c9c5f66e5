"""Writing an edited image with its source's colour profile, DPI and transparency."""

from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from .atomic import replacing
from .images import clean_image, to_pillow

ALPHA_FORMATS = ("PNG", "WEBP", "TIFF", "AVIF", "TGA", "JPEG2000")
PROFILE_FORMATS = ("PNG", "WEBP", "TIFF", "AVIF", "JPEG")
# The most that a JPEG can hold.
MAX_DPI = 1 << 16
# Where an ICC profile's header names its colour space.
COLOUR_SPACE = slice(16, 20)


def _format(path: Path) -> str:
    return Image.registered_extensions()[path.suffix.lower()]


def holds_alpha(path: Path) -> bool:
    """Tell whether the format that a name ends in can hold transparency."""
    return _format(path) in ALPHA_FORMATS


def holds_profile(path: Path) -> bool:
    """Tell whether the format that a name ends in is written with a colour profile."""
    return _format(path) in PROFILE_FORMATS


def read_metadata(path: Path) -> dict[str, Any]:
    """Return a file's DPI and its ICC profile, unless that is for grey or CMYK, read as RGB."""
    with Image.open(path) as file:
        profile, dpi = file.info.get("icc_profile"), file.info.get("dpi", (0, 0))
    kept = {"icc_profile": profile} if profile and profile[COLOUR_SPACE] == b"RGB " else {}
    return kept | ({"dpi": tuple(map(float, dpi))} if all(1 < x < MAX_DPI for x in dpi) else {})


def export_image(path: Path, image: Tensor, metadata: dict[str, Any]) -> None:
    """Write a (3 or 4, height, width) image. In a format with no alpha, transparency is black."""
    if len(image) > 3 and not holds_alpha(path):
        image = clean_image(image[None])[0]
    with replacing(path) as partial:
        to_pillow(image).save(partial, _format(path), quality=95, **metadata)
