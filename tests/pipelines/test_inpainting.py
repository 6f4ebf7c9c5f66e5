"""Inpainting, on the small models."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from edit_scenes import BLUE, SCENE, is_blue, textured
from ponderweaver import InfinityPipeline
from ponderweaver.conditions import filters
from ponderweaver.conditions.geometry import Box
from ponderweaver.demo.scenes import FIRST_UNSEEN, draw_scene
from ponderweaver.pipelines.runtime import Runtime
from research.measure_editing import (
    around,
    edge_f1,
    square_mask,
)
from research.measure_photo_editing import MINIATURE, round_trip


def test_a_light_touch_up_does_not_show_the_vaes_error():
    model, (mask, box) = InfinityPipeline.load(MINIATURE), square_mask((256, 256), 96, 0)
    source = textured((256, 256))
    lost, light, heavier = (
        box.of(image - source).abs().mean()
        for image in [round_trip(model, source)]
        + [model.with_source(source, mask=mask, mask_strength=x)("").tensors for x in (0.05, 0.3)]
    )
    assert 0 < light < lost / 5 and light < heavier < lost


@pytest.mark.parametrize(("size", "side"), [((128, 128), 20), ((301, 407), 260), ((900, 600), 20)])
def test_the_prompts_object_appears_in_the_mask_and_nothing_else_changes(model, size, side):
    source, (mask, box) = draw_scene(FIRST_UNSEEN + 2, size).image, square_mask(size, side, 0)
    image = model.with_source(source, mask=mask)("a blue ball").tensors
    assert is_blue(box.of(image)[0]) > 0.25
    around(box, 11).of(source).copy_(around(box, 11).of(image))
    assert torch.equal(image, source)


@pytest.mark.parametrize("form", ["tensors", "Pillow"])
def test_a_small_edit_of_24_megapixels_is_one_generation_and_one_copy(model, decoded, form):
    # An 8-bit mask is also converted, once.
    allowed = ("lift_", "copy_", *(("_to_copy", "div_") if form == "Pillow" else ()))

    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            if isinstance(result, torch.Tensor) and result.numel() >= 24_000_000:
                large[result.untyped_storage().data_ptr()] = result.untyped_storage().nbytes()
                assert function.is_view or function.__name__.startswith(allowed)
            return result

    class Previewing(Runtime):
        previews = True

        def report(self, done, total, preview):
            assert preview.dtype == torch.float32 and max(preview.shape) <= 1200

    source, large = torch.full((1, 3, 4000, 6000), 230, dtype=torch.uint8), {}
    mask, box = square_mask((4000, 6000), 160, 0)
    given = source / 255, mask
    if form == "Pillow":
        given = Image.new("RGB", (6000, 4000), (230,) * 3), Image.fromarray(mask[0, 0].numpy() > 0)
    with Copies():
        output = replace(model, runtime=Previewing()).with_source(given[0], mask=given[1])(BLUE)
        image = output.tensors if form == "tensors" else output.images[0]
    # The source, the mask in each form and the output, in bytes a pixel.
    sizes = [4, 12, 12] if form == "tensors" else [1, 3, 3, 4]
    assert len(decoded) == 1 and sorted(x // 24_000_000 for x in large.values()) == sizes
    image = image if form == "tensors" else torch.from_numpy(np.array(image)).movedim(-1, 0)[None]
    assert is_blue(box.of(output.tensors)[0]) > 0.25
    around(box, 11).of(image).fill_(image[0, 0, 0, 0])
    assert image.amin() == image.amax() == (230 if form == "Pillow" else 230 / 255)


@pytest.mark.parametrize("speed", ["exact", "sparse", "skip fine detail"])
def test_inpainting_keeps_the_latent_outside_the_mask(model, demo_backbone, decoded, speed):
    """The source's pixels are pasted back there, so the image alone would not show it."""
    left = (torch.arange(128) < 32).float().expand(128, 128)
    model.with_source(SCENE.image, mask=left, context=128)(BLUE, speed=speed)
    *_, source = demo_backbone.quantiser((1, 1)).quantise(demo_backbone.vae.encode(SCENE.image))
    inside, outside = (decoded[0] - source.accumulated).abs().tensor_split(2, dim=-1)
    assert outside.max() < 1e-5 and inside.mean() > 0.02


def test_a_source_mask_of_another_shape_is_stretched_over_the_source(model):
    mask = F.pad(torch.ones(1, 1, 16, 64), (0, 448))
    changed = (model.with_source(SCENE.image, mask=mask)(BLUE).tensors != SCENE.image).any(1)
    assert changed[..., :16].float().mean() > 0.9 and not changed[..., 32:].any()


def test_each_image_of_a_batch_has_its_own_crops(model):
    masks = [square_mask((128, 128), 20, seed)[0] for seed in (0, 1)]
    both = model.with_source(SCENE.image, mask=torch.cat([0 * masks[0], masks[1]]))(BLUE).tensors
    alone = model.with_source(SCENE.image, mask=masks[1])(BLUE, seed=1).tensors
    assert torch.equal(both, torch.cat([SCENE.image, alone]))


def test_a_condition_and_its_mask_follow_the_crop(model):
    source, box, seen = torch.full((1, 3, 1024, 1024), 0.5), Box(128, 640, 256, 768), []
    photo, mask = source.clone(), torch.zeros(1, 1, 1024, 1024)
    box.of(photo).copy_(SCENE.image)
    box.of(mask)[..., 12:-12, 12:-12] = 1

    def canny(image):
        seen.append(image)
        return filters.canny(image)

    def score(control_mask):
        steered = model.with_adapter("canny", photo, preprocess=canny, mask=control_mask)
        image = steered.with_source(source, mask=mask, context=1)(SCENE.caption).tensors
        return edge_f1(box.of(image), SCENE.image)

    assert score(mask) > 0.7 > score(mask.flip(-1))
    assert torch.equal(seen[0], SCENE.image)


def test_paint_on_a_transparent_area_shows_and_a_cut_outs_edge_stays(model):
    alpha = (torch.arange(128) < 64).float().expand(1, 1, 128, 128)
    layer = torch.cat([SCENE.image, alpha], 1)

    def alpha_after(box):
        box.of(mask := torch.zeros_like(alpha)).fill_(1)
        return model.with_source(layer, mask=mask)("a blue ball").tensors[:, 3:]

    beside = alpha_after(box := Box(40, 90, 70, 120))
    assert box.of(beside).min() == 1 and torch.equal(beside[..., :79], alpha[..., :79])
    assert torch.equal(alpha_after(Box(40, 30, 80, 70)), alpha)
