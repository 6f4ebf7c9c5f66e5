"""Picture files."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..kernels.pictures import clean_picture


def read_picture(path: Path) -> Tensor:
    """Return a file as a clean (1, 3, height, width) picture, the way up that viewers show it."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            # Pillow would clip 16-bit grey, rather than scale it, on the way to 8 bits.
            deep = image.mode.startswith("I;16")
            pixels = (
                np.array(image, np.float32) / 65535 if deep else np.array(image.convert("RGBA"))
            )
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot read {path} as a picture: {error}") from error
    return clean_picture(torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)[None], path.name)


def to_pillow(picture: Tensor) -> Image.Image:
    """Return a (3, height, width) picture in 8 bits."""
    return Image.fromarray((picture * 255).round().byte().permute(1, 2, 0).cpu().numpy())
