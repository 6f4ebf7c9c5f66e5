"""The forms in which a program holds an image, and the mistakes that go with them."""

import numpy as np
import pytest
import torch
from PIL import Image

from ponderweaver import load_condition
from ponderweaver.conditions.maps import load_mask
from ponderweaver.files.images import read_image

PIXELS = torch.randint(256, (3, 40, 24), generator=torch.Generator().manual_seed(0)).byte()


@pytest.mark.parametrize("form", [PIXELS, PIXELS / 255], ids=["uint8", "float"])
def test_an_array_is_read_with_its_channels_last(form):
    torch.testing.assert_close(read_image(form.permute(1, 2, 0).numpy()), PIXELS[None] / 255)


def test_a_boolean_array_is_a_mask():
    mask = PIXELS[0] > 100
    assert torch.equal(load_condition("grey", PIXELS, mask=mask.numpy()).mask[0, 0], mask.float())


@pytest.mark.parametrize("scaled", [PIXELS.float(), PIXELS / 127.5 - 1], ids=["255", "signed"])
def test_floats_in_another_range_are_refused(scaled):
    with pytest.raises(ValueError, match="Scale it to 0..1"):
        read_image(scaled)


def test_a_photograph_given_as_a_map_of_lines_is_reported(caplog):
    photograph = torch.tensor([0.4, 0.3, 0.1]).view(3, 1, 1) + PIXELS / 2550
    load_condition("canny", photograph, preprocess=True)
    load_condition("canny", PIXELS[:1] > 230)
    assert not caplog.text
    load_condition("canny", photograph)
    assert "looks like a photograph" in caplog.text


LEFT = np.indices((8, 8))[1] < 2


@pytest.mark.parametrize(
    "mask",
    [
        *(LEFT.astype(dtype) for dtype in (np.uint8, np.uint16, np.int64)),
        Image.fromarray(LEFT.astype(np.uint8)),
        torch.from_numpy(LEFT).long(),
        np.where(LEFT, 255, 0),
    ],
)
def test_labels_and_plain_integers_are_a_mask(mask):
    assert np.array_equal(load_mask(mask)[0, 0], LEFT)


def test_plain_integers_are_read_as_8_bits_or_refused():
    assert read_image(np.full((4, 4, 3), 51)).unique().item() == pytest.approx(0.2)
    with pytest.raises(ValueError, match="white is unknown"):
        read_image(np.full((4, 4, 3), 4000))


def test_a_mask_too_faint_to_act_is_reported(caplog):
    load_mask(torch.from_numpy(LEFT) / 255)
    assert "mask is empty" in caplog.text


def test_dark_paint_on_a_transparent_layer_is_ambiguous_and_a_hole_is_not():
    def layer(opaque):
        return np.dstack([np.zeros((8, 8, 3)), opaque])

    assert np.array_equal(load_mask(layer(~LEFT))[0, 0], LEFT)
    with pytest.raises(ValueError, match="either part may be the mask"):
        load_mask(layer(LEFT))
