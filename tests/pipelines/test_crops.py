"""The pixel work around inpainting and outpainting, with no model."""

import io

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from ponderweaver.conditions.geometry import Box, Crop, Frame, resize, resize_mask
from ponderweaver.files.images import from_pillow, to_pillow
from ponderweaver.pipelines.crops import MAX_REGIONS, feathered
from ponderweaver.pipelines.padding import find_original
from ponderweaver.pipelines.source import Source
from ponderweaver.pipelines.tiles import source_tiles


def canvas_for(size):
    return (
        (64, 32) if size[0] > 1.5 * size[1] else (32, 64) if size[1] > 1.5 * size[0] else (48, 48)
    )


def tiles_of(image, mask, **settings):
    source = Source(image, mask=mask, **settings)
    return list(source_tiles(source, tuple(image.shape[2:]), canvas_for, 13))


def stitched(image, mask, generate=lambda placed: 1 - placed, **settings):
    output = image.clone()
    for tile in tiles_of(image, mask, **settings):
        tile.stitch(output, generate(tile.placed), None, 4)
    return output


def mask_of(size, *boxes):
    mask = torch.zeros(1, 1, *size)
    for box in boxes:
        Box(*box).of(mask).fill_(1)
    return mask


def padded(image, sides, colour=0.5):
    mask = F.pad(torch.zeros_like(image[:, :1]), sides, value=1.0)
    return F.pad(image, sides, value=colour), mask


@st.composite
def masks(draw):
    size = draw(st.tuples(st.integers(1, 500), st.integers(1, 500)))
    corners = st.tuples(*(st.integers(0, side - 1) for side in size))
    parts = draw(st.lists(st.tuples(corners, st.integers(1, 200)), min_size=1, max_size=14))
    return mask_of(size, *((y, x, y + side, x + side) for (y, x), side in parts))


@given(masks())
@example(mask_of((300, 300), (0, 0, 300, 300)))
@example(mask_of((400, 400), *((y, x, y + 1, x + 1) for y in range(9, 400, 60) for x in (5, 390))))
def test_all_of_a_mask_changes_and_nothing_beyond_16_pixels(mask):
    image = 0.2 * torch.rand(1, 3, *mask.shape[2:])
    changed = (stitched(image, mask) != image).any(1)[0].numpy()
    distance = ndimage.distance_transform_edt(mask[0, 0] == 0)
    assert changed[distance == 0].all() and distance[changed].max() <= 16
    assert len(tiles_of(image, mask)) <= MAX_REGIONS


@given(st.integers(0, 9), st.integers(0, 9))
def test_a_mask_is_grown_and_then_feathered_by_the_pixels_asked_for(grow, feather):
    row = feathered(mask_of((41, 41), (20, 20, 21, 21)), grow, feather)[0, 0, 20]
    wanted = (1 - ((torch.arange(41) - 20).abs() - grow) / (feather + 1)).clamp(0, 1)
    torch.testing.assert_close(row, wanted)
    assert torch.equal(row == 0, wanted == 0)


def test_far_regions_get_their_own_crops_and_near_ones_share():
    image, first = torch.rand(1, 3, 600, 900), (100, 100, 160, 160)
    far, near = (mask_of((600, 900), first, (100, x, 160, x + 60)) for x in (700, 190))
    assert [tile.frame.size for tile in tiles_of(image, far)] == [(124, 124)] * 2
    assert len(tiles_of(image, near)) == 1
    (tile,) = tiles_of(image, mask_of((600, 900), first), context=50)
    assert tile.frame.crop.box == (39, 39, 221, 221)


def test_a_grey_mask_blends_and_faint_noise_does_not_count():
    image, mask = 0.2 * torch.rand(1, 3, 200, 200), mask_of((200, 200), (50, 50, 100, 100))
    full, half = stitched(image, mask), stitched(image, mask / 2 + 0.01 * (1 - mask))
    torch.testing.assert_close(half, (image + full) / 2)


def test_a_colour_shift_and_a_seam_are_corrected():
    image, mask = torch.full((1, 3, 900, 900), 0.4), mask_of((900, 900), (300, 300, 600, 600))
    assert (stitched(image, mask, lambda x: x + 0.04) - image).abs().max() < 1e-3
    tilted = stitched(image, mask, lambda x: x + torch.linspace(-0.4, 0.4, 48))
    assert (tilted - image)[..., 450, [300, 599]].abs().max() < 0.06


@pytest.mark.parametrize("side", [20, 200, 1000])
def test_a_crop_takes_the_same_part_of_a_map_of_any_resolution(side):
    def ramps(side):
        steps = (torch.arange(side) + 0.5) / side
        return torch.stack(torch.meshgrid(steps, steps, indexing="ij"))[None]

    box = Box(33, 71, 93, 131)
    placed = Frame(box.size, (60, 60), Crop(box, (200, 200))).place(ramps(side))
    torch.testing.assert_close(placed, box.of(ramps(200)), atol=2e-3, rtol=0)


@given(st.tuples(*[st.integers(0, 40)] * 4).filter(any), st.sampled_from([0.0, 0.5, 1.0]))
def test_padding_on_any_sides_is_found_and_takes_the_originals_colour(sides, colour):
    (left, _, top, _), original = sides, 0.2 + 0.01 * torch.rand(1, 3, 50, 70)
    image, mask = padded(original, sides, colour)
    assert find_original(image, mask) == (top, left, top + 50, left + 70)
    assert (stitched(image, mask, lambda x: x) - 0.205).abs().max() < 0.01


def test_a_plain_background_is_not_padding():
    y, x = torch.meshgrid(*[torch.arange(100.0) - 50] * 2, indexing="ij")
    background = (y.hypot(x) > 30).float()[None, None]
    for mask in (background, mask_of((100, 100), (0, 0, 10, 100)), torch.ones_like(background)):
        assert find_original(background.expand(1, 3, -1, -1), mask) is None


def test_a_small_original_is_continued_without_the_paddings_ringing():
    image, mask = padded(torch.full((1, 3, 6, 6), 0.1), (3, 3, 3, 3))
    assert (tiles_of(image, mask)[0].placed - 0.1).abs().max() < 1e-4
    assert find_original(image, torch.ones_like(mask)) is None


def test_a_horizon_is_continued_and_an_object_on_the_edge_is_not():
    original = torch.zeros(1, 3, 48, 24)
    original[:, 2, :24], original[:, 0, 34:39] = 1, 1
    (tile,) = tiles_of(*padded(original, (24, 0, 0, 0)))
    assert torch.equal(tile.placed[0, 2, :, 0], original[0, 2, :, 0])
    assert tile.placed[0, 0, 36, 23] == 1 and not tile.placed[0, 0, :, :16].any()


def test_the_pad_nodes_feathering_is_not_a_mask_but_paint_beside_it_is(comfyui):
    from nodes import ImagePadForOutpaint

    image, mask = ImagePadForOutpaint().expand_image(0.2 * torch.rand(1, 96, 96, 3), 8, 8, 8, 8, 40)
    image, mask = image.movedim(-1, 1), mask[None]
    inner = Box(24, 24, 88, 88)
    assert torch.equal(inner.of(stitched(image, mask)), inner.of(image))
    mask[..., 50:60, 50:60] = 1
    assert [tile.forced for tile in tiles_of(image, mask)] == [4, 2]


def test_the_fill_has_no_colour_that_the_edge_lacks():
    """Each channel's median of these three colours would be black."""
    original = torch.eye(3).repeat(1, 16)[None, :, :, None].expand(1, 3, 48, 24)
    (tile,) = tiles_of(*padded(original, (24, 0, 0, 0)))
    torch.testing.assert_close(tile.placed.sum(1), torch.ones(1, 48, 48))


def lossy(placed):
    """Stand in for a VAE that darkens and blurs."""
    return 0.6 * F.avg_pool2d(placed, 5, 1, 2, count_include_pad=False)


@given(masks().filter(lambda x: min(x.shape[2:]) > 1), st.floats(0.1, 0.4))
def test_a_touch_up_adds_only_its_difference_from_the_vaes_own_copy(mask, strength):
    output = (image := torch.rand(1, 3, *mask.shape[2:])).clone()
    for tile in tiles_of(image, mask, mask_strength=strength):
        tile.stitch(output, lossy(tile.placed), lossy(tile.placed), 4)
    assert (output - image).abs().max() < 1e-4


@pytest.mark.parametrize("settings", [{"mask_strength": 0.3}, {"prompt": "a wall"}])
def test_a_new_colour_keeps_the_texture_that_the_model_cannot_see(settings):
    output = (image := 0.3 + 0.2 * torch.rand(1, 3, 600, 600)).clone()
    (tile,) = tiles_of(image, mask_of((600, 600), (150, 150, 450, 450)), **settings)
    copy = lossy(tile.placed)
    tile.stitch(output, copy + 0.2 * mask_of((48, 48), (12, 12, 36, 36)), copy, 4)
    assert (Box(260, 260, 340, 340).of(output - image) - 0.2).abs().max() < 0.01


def test_a_replacement_shows_no_trace_of_what_was_there():
    mask = mask_of((600, 600), (150, 150, 450, 450))
    written = 0.5 + 0.3 * mask_of((600, 600), (290, 200, 292, 400)).expand(1, 3, -1, -1)
    output = stitched(written, mask, lambda x: torch.full_like(x, 0.5))
    assert (output - 0.5).abs().max() < 1e-4 and not tiles_of(written, mask)[0].detail


def test_a_large_colour_error_is_corrected_on_the_background_and_not_on_a_new_object():
    image, mask = torch.full((1, 3, 900, 900), 0.4), mask_of((900, 900), (300, 300, 600, 600))
    output = stitched(image, mask, lambda x: x - 0.2 + 0.6 * mask_of((48, 48), (21, 21, 27, 27)))
    assert (output[..., 450, 300:390] - 0.4).abs().max() < 0.01
    assert (output[..., 450, 450] - 0.8).abs().max() < 0.07


@pytest.mark.parametrize("colour", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("form", ["exact", "short", "overlapping", "blurred", "JPEG"])
def test_padding_made_in_an_image_editor_is_found(colour, form):
    original = torch.tensor([0.2, 0.7, 0.3]).view(1, 3, 1, 1) + 0.01 * torch.rand(300, 400)
    image, mask = padded(original, (101, 101, 0, 53), colour)
    if form == "JPEG":
        to_pillow(image[0]).save(file := io.BytesIO(), "JPEG", quality=90)
        image = from_pillow(Image.open(file))
    elif form == "blurred":
        mask = torch.from_numpy(ndimage.gaussian_filter(mask.numpy(), 3, axes=(2, 3)))
    elif form != "exact":
        mask = F.max_pool2d(mask, 25, 1, 12) if form != "short" else -F.max_pool2d(-mask, 5, 1, 2)
    output = stitched(image, mask, lambda x: x)
    assert (output - original.mean((2, 3), keepdim=True)).abs().mean(1).quantile(0.98) < 0.04
    assert torch.equal(output[..., :270, 130:470], image[..., :270, 130:470])


def test_a_band_of_mask_over_an_object_on_a_plain_background_is_not_padding():
    image = 1 - mask_of((200, 200), (50, 80, 150, 120)).expand(1, 3, -1, -1)
    assert find_original(image, mask_of((200, 200), (0, 0, 60, 200))) is None


def test_a_band_of_mask_across_a_padded_image_is_inpainted():
    image, mask = padded(0.2 * torch.rand(1, 3, 200, 200), (30, 0, 0, 0))
    mask[..., 100:120, :] = 1
    assert (stitched(image, mask) != image)[..., 100:120, :].any(1).all()


def test_a_coarse_mask_does_not_spread():
    image, coarse = 0.2 * torch.rand(1, 3, 1000, 1000), mask_of((10, 10), (4, 4, 6, 6))
    exact = mask_of((1000, 1000), (400, 400, 600, 600))
    assert torch.equal(stitched(image, coarse), stitched(image, exact))


def test_a_turned_mask_is_refused():
    with pytest.raises(ValueError, match="mask is 80x60 and its image 60x80"):
        Source(torch.rand(1, 3, 80, 60), mask=torch.ones(1, 1, 60, 80))


@given(st.integers(1, 300), st.integers(1, 9), st.integers(2, 300))
def test_a_column_is_resized_as_a_row_is(height, width, rows):
    ramp = torch.linspace(0, 1, height).view(1, 1, -1, 1).repeat(1, 1, 1, width)
    for resizer in (resize, resize_mask):
        torch.testing.assert_close(resizer(ramp, (rows, 1)), resizer(ramp, (rows, 2))[..., :1])
