"""What all edits share: strengths, sizes, bit depths and presets, on the demo models."""

import pytest
import torch

from edit_scenes import BLUE, SCENE, SUBJECT, is_blue
from ponderweaver.conditions import measures
from research.measure_editing import (
    padded,
)

MODES = {
    "variation": ("strength", {}),
    "inpainting": ("mask_strength", {"mask": SUBJECT}),
    "prompt edit": ("prompt_strength", {"prompt": SCENE.caption}),
    "masked prompt edit": ("mask_strength", {"mask": SUBJECT, "prompt": SCENE.caption}),
}


@pytest.mark.parametrize("mode", MODES)
def test_likeness_falls_as_strength_rises_from_the_sources_own_pixels(model, mode):
    name, given = MODES[mode]
    images = [
        model.with_source(SCENE.image, **given, **{name: x})(BLUE).tensors for x in (0, 0.2, 0.4, 1)
    ]
    errors = [measures.squared_error(image, SCENE.image).item() for image in images]
    assert errors[0] == 0 and errors == sorted(set(errors))


@pytest.mark.parametrize("given", [{"mask": SUBJECT}, {"prompt": SCENE.caption}])
def test_a_variations_strength_is_reported_as_ignored_in_an_edit(model, given, caplog):
    usual = model.with_source(SCENE.image, strength=0.7, **given)(BLUE).tensors
    assert not caplog.text
    assert torch.equal(model.with_source(SCENE.image, strength=0.1, **given)(BLUE).tensors, usual)
    assert "strength is ignored" in caplog.text


def test_a_size_applies_or_is_reported_as_ignored(model, caplog):
    edited = model.with_source(SCENE.image, prompt=SCENE.caption)(BLUE, width=90, height=60)
    assert edited.images[0].size == (90, 60) and not caplog.text
    unpainted = model.with_source(SCENE.image, mask=0 * SUBJECT)(BLUE, width=90)
    assert torch.equal(unpainted.tensors, SCENE.image)
    assert "width and height are ignored" in caplog.text


def test_an_8_bit_source_gives_the_pixels_of_a_float_one(model):
    for given in (padded(SCENE.image, (32, 0, 0, 0)), {"image": SCENE.image, "mask": SUBJECT}):
        pixels = (255 * given["image"]).round().byte()
        exact, rounded = (
            model.with_source(x, mask=given["mask"])(BLUE) for x in (pixels / 255, pixels)
        )
        assert rounded.images[0].tobytes() == exact.images[0].tobytes()
        assert (rounded.tensors - exact.tensors).abs().max() < 0.51 / 255


def test_a_source_keeps_its_size_past_the_limit_on_sides(model):
    source, mask = torch.full((1, 3, 300, 9000), 0.5), torch.zeros(300, 9000)
    mask[100:200, 8800:8900] = 1
    edited = model.with_source(source, mask=mask)("a blue ball").tensors
    assert edited.shape == source.shape and is_blue(edited[0, :, 100:200, 8800:8900]) > 0.25
    with pytest.raises(ValueError, match="too much for one run"):
        model.with_source(source)("a blue ball", height=400)


def test_a_thin_upright_source_is_varied_and_inpainted(model):
    source = torch.linspace(0, 1, 1500).view(-1, 1).repeat(1, 3, 1, 9)
    assert (model.with_source(source, strength=0.2)("").tensors - source).abs().mean() < 0.15
    edited = model.with_source(source, mask=(source[:, :1] > 0.2).float())(BLUE).tensors
    assert edited.isfinite().all() and torch.equal(edited[:, :, :280], source[:, :, :280])


def test_a_preset_never_skips_all_that_a_variation_generates(model):
    variation = model.with_source(SCENE.image, strength=0.2)
    first, second = variation(BLUE, batch=2, speed="skip fine detail").tensors
    assert not torch.equal(first, second)


def test_a_range_that_a_preset_skips_is_reported(model, caplog):
    late = model.with_adapter("canny", SCENE.image, preprocess=True, start=0.85)
    late(BLUE, speed="sparse")
    assert not caplog.text
    late(BLUE, speed="skip fine detail")
    assert "that this speed runs" in caplog.text
