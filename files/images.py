"""Images between files, Pillow and tensors, which are (batch, channels, height, width)."""

import contextlib
import hashlib
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from .atomic import replacing
from .paths import user_path

BITS_PER_SAMPLE = ExifTags.Base.BitsPerSample
# Resizing leaves floating-point pixels a little outside 0..1.
OVERSHOOT = 0.1
# Other nodes overshoot further, but past these a tensor is in another range: -1..1, or 0..255.
OTHER_RANGE = (-0.5, 8)
# What Pillow's readers raise for a damaged file.
DAMAGE = (OSError, SyntaxError, ValueError, TypeError, EOFError, struct.error)
# The turn that each EXIF orientation asks for. From 5 on, it swaps the sides.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

OneImage = str | Path | Image.Image | np.ndarray | Tensor
# A file, a Pillow image, a channels-last array, a channels-first tensor, or several of one size.
ImageLike = OneImage | Sequence[OneImage]


def _unit_range(x: Tensor, name: str, is_mask: bool = False) -> Tensor:
    if not x.numel():
        raise ValueError(f"The {name} is empty: its shape is {tuple(x.shape)}.")
    if x.dtype in (torch.int32, torch.int64):  # NumPy's and torch's types for plain integers.
        if x.min() < 0 or x.max() > 255:
            raise ValueError(
                f"The {name} holds {x.dtype} values outside 0..255, so its white is unknown. "
                "Give it as uint8, as uint16, or as floating point from 0 to 1."
            )
        x = x.byte()
    if not x.is_floating_point() and x.dtype != torch.bool:
        scaled = x.cpu().float().div_(torch.iinfo(x.dtype).max)
        return scaled.clamp_min_(0) if x.dtype.is_signed else scaled
    x = x.detach().float().cpu()
    # On a large photograph, any copy costs more than the two reductions.
    low, high = x.amin(), x.amax()
    if not (low.isfinite() and high.isfinite()):
        raise ValueError(f"The {name} holds NaN or infinite values. Check what produced it.")
    if not is_mask and (low < OTHER_RANGE[0] or high > OTHER_RANGE[1]):
        raise ValueError(f"The {name} holds values from {low:g} to {high:g}. Scale it to 0..1.")
    return x if low >= 0 and high <= 1 else x.clamp(0, 1)


def split_alpha(image: Tensor, name: str = "image") -> tuple[Tensor, Tensor | None]:
    """Return float32 RGB from grey or colour of any bit depth, and any alpha below 1."""
    if image.ndim != 4 or image.shape[1] > 4:
        raise ValueError(
            f"The {name} must have 1 to 4 channels; its shape is {tuple(image.shape)}."
        )
    image = _unit_range(image, name)
    if image.shape[1] % 2:
        return image.expand(-1, 3, -1, -1), None
    alpha = image[:, -1:]
    return image[:, :-1].expand(-1, 3, -1, -1), alpha if alpha.min() < 1 else None


def clean_image(image: Tensor, name: str = "image") -> Tensor:
    """Return float32 RGB from grey or colour of any bit depth. Transparent pixels become black."""
    colours, alpha = split_alpha(image, name)
    return colours if alpha is None else colours * alpha


def clean_mask(mask: Tensor) -> Tensor:
    """Return float32 (batch, 1, height, width) from a mask with any leading axes."""
    return _unit_range(mask, "mask", is_mask=True).reshape(-1, 1, *mask.shape[-2:])


def digest(image: Tensor) -> bytes:
    """Return a fingerprint of a CPU tensor's values."""
    return hashlib.sha256(image.contiguous().numpy().data).digest()


def pixels_of(image: Image.Image, name: str = "image") -> Tensor:
    """Return (1, channels, height, width), with any alpha, in a type whose range is known."""
    if image.mode == "F":
        pixels = np.array(image)
        if pixels.min() < -OVERSHOOT or pixels.max() > 1 + OVERSHOOT:
            raise ValueError(
                f"{name} holds floating-point values from {pixels.min():g} to {pixels.max():g}, "
                "so its white is unknown. Save it scaled to 0..1, or in 8 or 16 bits."
            )
    elif image.mode.startswith("I"):
        # Pillow would clip deep grey, rather than scale it, on the way to 8 bits.
        (bits,) = getattr(image, "tag_v2", {}).get(BITS_PER_SAMPLE, (16,))
        pixels = np.array(image, np.float32) / (2**bits - 1)
        if bits > 16 or pixels.min() < 0 or pixels.max() > 1:
            raise ValueError(
                f"{name} holds 32-bit or signed integers, so its white is unknown. Save it in 8 or "
                "16 bits, or as floating point from 0 to 1."
            )
    else:
        opaque = "L" if image.mode in ("1", "L") else "RGB"
        mode = "RGBA" if image.has_transparency_data else opaque
        pixels = np.array(image if image.mode == mode else image.convert(mode))
    return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)[None]


def from_pillow(image: Image.Image, name: str = "image") -> Tensor:
    """Return a clean (1, 3, height, width) image."""
    return clean_image(pixels_of(image, name), name)


def to_pillow(image: Tensor) -> Image.Image:
    """Return a (3, height, width) image in 8 bits."""
    return Image.fromarray((image * 255).round().byte().permute(1, 2, 0).cpu().numpy())


def _orientation(image: Image.Image) -> int:
    """Return an image's EXIF orientation. Damaged EXIF is ignored, as viewers ignore it."""
    with contextlib.suppress(*DAMAGE):
        if (found := image.getexif().get(ExifTags.Base.Orientation)) in TURNS:
            return int(found)
    return 1


def _upright(image: Image.Image) -> Image.Image:
    # ImageOps.exif_transpose also writes the EXIF back, which fails on a tag of the wrong type.
    image.load()
    turn = TURNS.get(_orientation(image))
    return image if turn is None else image.transpose(turn)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as file:
            yield file
    except (*DAMAGE, Image.DecompressionBombError) as error:
        cause = str(error)
        if "MAX_TEXT" in cause or "text chunks" in cause:
            cause = "its embedded text is too large. Save it again without metadata."
        raise ValueError(f"Cannot read {path} as an image: {cause}") from error


def read_pixels(path: Path) -> Tensor:
    """Return a file's pixels, with any alpha, the way up that viewers show them."""
    with _opened(path) as file:
        return pixels_of(_upright(file), path.name)


def checked_size(path: Path) -> tuple[int, int]:
    """Return the height and width of `read_pixels`, or raise its error, at little cost."""
    with _opened(path) as file:
        # A JPEG is decoded to its end, but at an eighth of its size.
        whole, is_reduced = file.size, file.draft(None, (1, 1))
        file.load()
        if file.mode[0] in "FI":
            pixels_of(file, path.name)
        width, height = whole if is_reduced else file.size
        return (width, height) if _orientation(file) >= 5 else (height, width)


def as_pixels(image: ImageLike, name: str = "image") -> Tensor:
    """Return any form of image as (batch, channels, height, width), with its alpha."""
    if isinstance(image, str | Path):
        if not (path := user_path(image)).exists():
            raise FileNotFoundError(f"There is no file {path}.")
        return read_pixels(path)
    if isinstance(image, Image.Image):
        return pixels_of(_upright(image), name)
    if isinstance(image, np.ndarray):
        image = torch.from_numpy(np.atleast_3d(image).copy()).movedim(-1, -3)
    if isinstance(image, Tensor):
        return image[(None,) * (4 - image.ndim)]
    parts = [_unit_range(as_pixels(x, name), name) for x in image]
    parts = [x.expand(-1, 3, -1, -1) if x.shape[1] == 1 else x for x in parts]
    if len({x.shape[1:] for x in parts}) != 1:
        raise ValueError(f"A batch needs one {name} or more, all of one size and colour mode.")
    return torch.cat(parts)


def read_image(image: ImageLike, name: str = "image") -> Tensor:
    """Return any form of image as float32 RGB in [0, 1]. Transparent pixels become black."""
    return clean_image(as_pixels(image, name), name_of(image, name))


def name_of(image: ImageLike, otherwise: str) -> str:
    """Return what messages call an image: its file's name, if it has one."""
    return Path(image).name if isinstance(image, str | Path) else otherwise


def write_image(path: Path, image: Tensor) -> None:
    """Write a (3, height, width) image, in the format that the name ends in."""
    with replacing(path) as partial:
        to_pillow(image).save(
            partial, Image.registered_extensions()[path.suffix.lower()], quality=95
        )
