"""Pictures to and from Pillow and files."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

from ..kernels.pictures import clean_picture
from .atomic import replacing


def from_pillow(image: Image.Image, name: str = "picture") -> Tensor:
    """Return a clean (1, 3, height, width) picture."""
    # Pillow would clip 16-bit grey, rather than scale it, on the way to 8 bits.
    deep = image.mode.startswith("I;16")
    pixels = np.array(image, np.float32) / 65535 if deep else np.array(image.convert("RGBA"))
    return clean_picture(torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)[None], name)


def to_pillow(picture: Tensor) -> Image.Image:
    """Return a (3, height, width) picture in 8 bits."""
    return Image.fromarray((picture * 255).round().byte().permute(1, 2, 0).cpu().numpy())


def with_label(picture: Tensor, text: str) -> Tensor:
    """Return a (3, height, width) picture as a batch of one, with a line of text below it."""
    height, width = picture.shape[1:]
    line = max(12, width // 10)
    image = ImageOps.expand(to_pillow(picture), (0, 0, 0, line))
    font = ImageFont.load_default(0.8 * line)
    ImageDraw.Draw(image).text((width / 2, height + line / 2), text, "white", font, anchor="mm")
    return from_pillow(image)


def read_picture(path: Path) -> Tensor:
    """Return a file's picture, the way up that viewers show it."""
    try:
        with Image.open(path) as file:
            return from_pillow(ImageOps.exif_transpose(file), path.name)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot read {path} as a picture: {error}") from error


def write_picture(path: Path, picture: Tensor) -> None:
    """Write a (3, height, width) picture, in the format that the name ends in."""
    with replacing(path) as partial:
        to_pillow(picture).save(
            partial, Image.registered_extensions()[path.suffix.lower()], quality=95
        )
