import struct

import pytest
import torch
from PIL import Image, ImageOps, PngImagePlugin

from ponderweaver.files.images import checked_size, pixels_of, read_image, read_pixels

NOISE = Image.effect_noise((41, 19), 50).convert("RGB")


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_file_is_turned_as_pillow_turns_it(orientation, suffix, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    NOISE.save(path := tmp_path / f"a.{suffix}", exif=exif)
    with Image.open(path) as file:
        wanted = pixels_of(ImageOps.exif_transpose(file))
    assert torch.equal(read_pixels(path), wanted)
    assert checked_size(path) == wanted.shape[2:] == ((41, 19) if orientation > 4 else (19, 41))


# An orientation of 6, and a resolution that is text.
MISTYPED = b"II*\0" + struct.pack("<IHHHIIHHI4sI", 8, 2, 0x112, 3, 1, 6, 0x11A, 2, 4, b"abc", 0)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(("exif", "size"), [(MISTYPED, (41, 19)), (b"rubbish!", (19, 41))])
def test_damaged_exif_does_not_stop_an_image(exif, size, suffix, tmp_path):
    NOISE.save(path := tmp_path / f"a.{suffix}", exif=b"Exif\0\0" + exif)
    assert read_pixels(path).shape[2:] == checked_size(path) == size


@pytest.mark.parametrize("read", [read_pixels, checked_size])
def test_a_file_that_cannot_be_read_is_named(read, tmp_path):
    text = PngImagePlugin.PngInfo()
    text.add_text("workflow", "x" * (2 << 20), zip=True)
    NOISE.save(tmp_path / "wordy.png", pnginfo=text)
    with pytest.raises(ValueError, match=r"wordy\.png .*embedded text is too large"):
        read(tmp_path / "wordy.png")
    Image.new("F", (4, 4), 30).save(tmp_path / "metres.tif")
    with pytest.raises(ValueError, match=r"metres\.tif holds"):
        read(tmp_path / "metres.tif")


def test_a_batch_may_mix_grey_and_colour_files():
    grey = Image.new("L", (5, 4), 90)
    first, second = read_image([grey, grey.convert("RGB")])
    assert first.shape == (3, 4, 5) and torch.equal(first, second)
