"""Maps and masks as people make them."""

import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from ponderweaver.conditions import filters, measures
from ponderweaver.conditions.geometry import Frame, resize
from ponderweaver.conditions.kinds import KINDS
from ponderweaver.conditions.maps import clean_map, painted_mask
from ponderweaver.conditions.sets import Condition
from ponderweaver.files.images import pixels_of, read_image
from ponderweaver.training.data.dataset import load_example
from ponderweaver.training.data.examples import Example

FRAME = Frame((128, 128), (128, 128))
DRAWN = ("canny", "sketch", "soft_edge")


def strokes(side=128, width=1):
    image = Image.new("L", (side, side))
    pen = ImageDraw.Draw(image)
    pen.ellipse([side * x for x in (0.2, 0.1, 0.8, 0.6)], outline=255, width=width)
    pen.line([side * x for x in (0.1, 0.9, 0.9, 0.7)], 255, width)
    return pixels_of(image.convert("RGB")) / 255


def scanned(lines):
    """Pencil on yellowed, unevenly lit, grainy paper, as a JPEG."""
    light = torch.linspace(0.6, 0.95, lines.shape[-1]) * torch.tensor([1, 0.96, 0.85]).view(3, 1, 1)
    page = light * (1 - 0.5 * lines[0]) + 0.015 * torch.randn_like(lines[0])
    file = io.BytesIO()
    Image.fromarray((255 * page.clamp(0, 1)).byte().permute(1, 2, 0).numpy()).save(file, "JPEG")
    return pixels_of(Image.open(file))


@pytest.mark.parametrize("kind", DRAWN)
def test_every_form_of_a_drawing_is_white_on_black(kind):
    lines = strokes()
    red = torch.tensor([1.0, 0, 0]).view(1, 3, 1, 1)
    hole = F.pad(torch.zeros(1, 1, 8, 8), (0, 120, 0, 120), value=1.0)
    for form in (
        lines,
        1 - lines,
        1 - 0.3 * lines,
        torch.lerp(torch.ones_like(lines), red, lines),
        torch.cat([0 * lines, lines[:, :1]], 1),
        torch.cat([red + 0 * lines, lines[:, :1]], 1),
        torch.cat([lines, hole], 1),
        torch.cat([(1 - lines) * hole, hole], 1),
    ):
        torch.testing.assert_close(clean_map(kind, form), lines)


def test_a_scan_loses_its_paper_and_keeps_its_lines():
    cleaned = clean_map("sketch", scanned(strokes(1024, 4)))
    assert cleaned.median() == 0
    fitted = Condition("sketch", cleaned).fitted(FRAME)
    assert measures.edge_f1(fitted, strokes(128, 2)) > 0.95 and fitted.median() < 0.01
    assert not clean_map("sketch", scanned(0 * strokes(512))).any()


def test_the_invert_setting_overrides_the_guess():
    lines, ramp = strokes(), torch.linspace(0.5, 1, 8).expand(1, 3, 8, 8)
    assert torch.equal(clean_map("canny", 1 - lines, "no"), 1 - lines)
    assert torch.equal(clean_map("canny", lines, "yes"), 1 - lines)
    assert torch.equal(clean_map("depth", ramp), ramp)
    assert torch.equal(clean_map("depth", ramp, "yes"), 1 - ramp)


def test_each_map_of_a_batch_has_its_own_polarity_and_dense_edges_keep_theirs():
    lines, dense = strokes(), filters.soft_edges(torch.rand(1, 3, 128, 128).round())
    assert dense.median() > 0.5
    batch = clean_map("soft_edge", torch.cat([lines, 1 - lines, dense]))
    torch.testing.assert_close(batch, torch.cat([lines, lines, dense]))


@pytest.mark.parametrize("kind", [name for name, kind in KINDS.items() if kind.lines])
@pytest.mark.parametrize(("side", "width"), [(4096, 3), (700, 1), (150, 1)])
def test_lines_survive_shrinking(kind, side, width):
    fitted = Condition(kind, strokes(side, width)).fitted(FRAME)
    assert measures.edge_f1(fitted, strokes(), tolerance=2) > 0.98


def test_wide_soft_lines_shrink_as_any_image_does():
    soft = filters.blur(strokes(256, 8), 3)
    assert (Condition("soft_edge", soft).fitted(FRAME) - resize(soft, (128, 128))).abs().max() < 0.1


def test_a_textured_photographs_edges_keep_the_density_that_training_sees():
    octaves = [resize(torch.rand(1, 3, n, n), (512, 512)) for n in (32, 64, 128, 256)]
    photograph = (1.8 * (sum(octaves) / 4 - 0.5) + 0.5).clamp(0, 1)
    trained = filters.canny(FRAME.place(photograph))
    made = Condition("canny", photograph, preprocessor=filters.canny)
    assert torch.equal(made.fitted(FRAME), trained)
    supplied = Condition("canny", filters.canny(photograph)).fitted(FRAME)
    assert (supplied > 0.5).float().mean() < 1.4 * trained.mean()


def test_training_reads_a_drawing_as_sampling_does(tmp_path):
    drawing = 1 - strokes(1024, 2)
    Image.fromarray((255 * drawing[0, 0]).byte().numpy()).save(file := tmp_path / "a.png")
    _, maps = load_example(Example("", file, {"sketch": file}), (128, 128), ["sketch"])
    assert torch.equal(maps["sketch"], Condition("sketch", 1 - drawing).fitted(FRAME))


RAMP = np.linspace(0, 1, 64, dtype=np.float32).reshape(8, 8)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("float.tif", RAMP),
        ("float.pfm", RAMP),
        *((f"16.{x}", (RAMP * 65535).astype(np.uint16)) for x in ("tif", "png", "pgm")),
        ("big-endian.tif", (RAMP * 65535).astype(">u2")),
    ],
)
def test_every_bit_depth_is_scaled(name, pixels, tmp_path):
    Image.fromarray(pixels).save(tmp_path / name)
    assert np.allclose(read_image(tmp_path / name)[0, 1], RAMP, atol=1e-4)


@pytest.mark.parametrize(
    "pixels", [80 * RAMP, RAMP - 1, (RAMP * 255).astype(np.int32), RAMP + np.nan]
)
def test_a_file_whose_white_is_unknown_is_refused_by_name(pixels, tmp_path):
    Image.fromarray(pixels).save(tmp_path / "metres.tif")
    with pytest.raises(ValueError, match="metres.tif holds"):
        read_image(tmp_path / "metres.tif")


def test_every_form_of_a_mask_gives_the_painted_part():
    painted = F.pad(torch.ones(1, 1, 4, 6), (1, 9, 2, 10))
    photograph, red = torch.rand(1, 3, 16, 16), torch.tensor([1.0, 0, 0]).view(1, 3, 1, 1)
    for form in (
        painted,
        red * painted,
        torch.cat([photograph, 1 - painted], 1),
        torch.cat([0 * photograph, 1 - painted], 1),
        torch.cat([red * painted, painted], 1),
        torch.cat([painted, 1 + 0 * painted], 1),
    ):
        assert torch.equal(painted_mask(form, "mask.png"), painted)
    with pytest.raises(ValueError, match="photo.png is a colour image with no transparent part"):
        painted_mask(photograph, "photo.png")


@given(st.integers(8, 200), st.integers(8, 200))
def test_a_mask_of_any_shape_is_stretched_over_its_own_image(rows, columns):
    mask = F.pad(torch.ones(1, 1, rows, columns), (0, 3 * columns, 0, 3 * rows))
    frame = Frame((60, 180), (60, 180))
    fitted = Condition("depth", torch.ones(1, 3, 20, 60), mask=mask).fitted_mask(frame)
    assert fitted[..., :11, :39].min() > 0.9 and fitted.mean() == pytest.approx(1 / 16, abs=0.01)
