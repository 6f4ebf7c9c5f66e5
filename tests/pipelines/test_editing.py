"""Variations, inpainting, outpainting, prompt edits and style, on the demo models."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from ponderweaver import InfinityPipeline
from ponderweaver.conditions import filters, measures
from ponderweaver.conditions.geometry import Box
from ponderweaver.demo.scenes import FIRST_UNSEEN, draw_scene
from ponderweaver.pipelines.editing import Edit, depth_into, disagreement, keep_margin
from ponderweaver.pipelines.runtime import Runtime
from ponderweaver.pipelines.style import principal_part
from research.measure_editing import (
    around,
    continued_background,
    edge_f1,
    edge_fill,
    padded,
    square_mask,
)
from research.measure_photo_editing import MINIATURE, round_trip, seam_step

SCENE, OTHER = (draw_scene(FIRST_UNSEEN + index) for index in (2, 9))
BLUE, SUBJECT = SCENE.caption.replace("red", "blue"), SCENE.subject.float()
MODES = {
    "variation": ("strength", {}),
    "inpainting": ("mask_strength", {"mask": SUBJECT}),
    "prompt edit": ("prompt_strength", {"prompt": SCENE.caption}),
    "masked prompt edit": ("mask_strength", {"mask": SUBJECT, "prompt": SCENE.caption}),
}


@pytest.fixture(scope="module")
def model(demo_backbone):
    return InfinityPipeline(demo_backbone)


@pytest.fixture
def decoded(demo_backbone, monkeypatch):
    latents, decode = [], demo_backbone.vae.decode
    monkeypatch.setattr(demo_backbone.vae, "decode", lambda x: latents.append(x) or decode(x))
    return latents


def textured(size):
    """Return patches of dull colour with a grain, which the demo's VAE cannot reproduce."""
    patches = F.interpolate(torch.rand(1, 3, 12, 12), size, mode="bilinear")
    return 0.2 + 0.4 * patches + 0.2 * torch.rand(size)


def is_blue(pixels):
    return (pixels[2] > pixels[:2].amax(0) + 0.3).float().mean()


@pytest.mark.parametrize("mode", MODES)
def test_likeness_falls_as_strength_rises_from_the_sources_own_pixels(model, mode):
    name, given = MODES[mode]
    images = [
        model.with_source(SCENE.image, **given, **{name: x})(BLUE).tensors for x in (0, 0.2, 0.4, 1)
    ]
    errors = [measures.squared_error(image, SCENE.image).item() for image in images]
    assert errors[0] == 0 and errors == sorted(set(errors))


@pytest.mark.parametrize("sides", [(64, 0, 0, 0), (32, 32, 32, 32)])
def test_outpainting_departs_from_the_edges_fill_as_strength_rises(model, sides):
    given, filled = padded(SCENE.image, sides), edge_fill(model, SCENE.image, sides)
    untouched, *images = (
        model.with_source(**given, mask_strength=x)(BLUE).tensors for x in (0, 0.2, 0.6, 1)
    )
    errors = [measures.squared_error(image, filled).item() for image in images]
    assert torch.equal(untouched, given["image"]) and errors == sorted(set(errors))


def test_a_light_touch_up_does_not_show_the_vaes_error():
    model, (mask, box) = InfinityPipeline.load(MINIATURE), square_mask((256, 256), 96, 0)
    source = textured((256, 256))
    lost, light, heavier = (
        box.of(image - source).abs().mean()
        for image in [round_trip(model, source)]
        + [model.with_source(source, mask=mask, mask_strength=x)("").tensors for x in (0.05, 0.3)]
    )
    assert 0 < light < lost / 5 and light < heavier < lost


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


def test_an_8_bit_source_gives_the_pixels_of_a_float_one(model):
    for given in (padded(SCENE.image, (32, 0, 0, 0)), {"image": SCENE.image, "mask": SUBJECT}):
        pixels = (255 * given["image"]).round().byte()
        exact, rounded = (
            model.with_source(x, mask=given["mask"])(BLUE) for x in (pixels / 255, pixels)
        )
        assert rounded.images[0].tobytes() == exact.images[0].tobytes()
        assert (rounded.tensors - exact.tensors).abs().max() < 0.51 / 255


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


@pytest.mark.parametrize("sides", [(64, 0, 0, 0), (48, 0, 48, 0), (32, 32, 32, 32)])
def test_outpainting_continues_the_background(model, sides):
    given = padded(OTHER.image, sides)
    image = model.with_source(**given)("a yellow ball").tensors
    error = (image - continued_background(OTHER, sides)).abs()[..., given["mask"][0, 0] > 0]
    assert 255 * error.mean() < 15
    inner = Box(sides[2] + 11, sides[0] + 11, sides[2] + 117, sides[0] + 117)
    assert torch.equal(inner.of(image), inner.of(given["image"]))


def test_padding_fades_in_over_each_scales_own_cells(demo_backbone):
    quantiser, gate = demo_backbone.quantiser((1, 1)), (torch.arange(16) >= 4).float()
    gate, bits = gate.expand(1, 1, 16, 16), [torch.zeros(1, 1, x, x).bool() for x in (4, 16)]
    edit = Edit(bits, gate=gate, depth=depth_into(gate))
    coarse, fine = (edit.residual(quantiser, i, ~x, None)[0, 0, 8] for i, x in enumerate(bits))
    assert coarse.diff().max() == 0.25 and coarse[3] == -1 and coarse[-1] == fine[5] == 1


def test_that_fade_lessens_the_step_at_the_seam(monkeypatch):
    given = padded(textured((256, 192)), (64, 0, 0, 0))
    outpainter = InfinityPipeline.load(MINIATURE).with_source(**given)
    faded = seam_step(outpainter("a photo", batch=2).tensors)
    monkeypatch.setattr("ponderweaver.pipelines.editing.FADE_CELLS", 1e-3)
    assert faded < 0.8 * seam_step(outpainter("a photo", batch=2).tensors)


def test_a_prompt_edits_gate_ignores_slight_drops_and_widens_with_strength(demo_backbone):
    quantiser = demo_backbone.quantiser((1, 1))
    drops = torch.tensor([0.09, 0.18, 0.5, 0.5]).repeat_interleave(4).expand(1, 8, 16, 16)
    usual, full = (disagreement(quantiser, [drops], x)[0, 0, 0, ::4].tolist() for x in (0.5, 1))
    assert usual == [0, 0, 1, 1] and full == [0, 1, 1, 1]
    assert disagreement(quantiser, [drops * 0 + 0.09], 0.5).min() == 1  # An edit of everything.


def test_a_prompt_edit_of_an_object_leaves_the_texture_around_it_alone(model):
    scene = draw_scene(FIRST_UNSEEN + 2, (256, 256))
    source = torch.where(scene.subject, scene.image, textured((256, 256)))
    edited = model.with_source(source, prompt=SCENE.caption)(BLUE).tensors
    change = (edited - source).abs()[0][:, ~scene.subject]
    assert is_blue(edited[0][:, scene.subject]) > 0.8
    assert change.any(0).float().mean() < 0.2 and 255 * change.mean() < 2


def test_a_source_prompt_leaves_no_padding_unfilled(model):
    given = padded(OTHER.image, (64, 0, 0, 0))
    plain, described = (model.with_source(**given, prompt=x)(BLUE).tensors for x in ("", BLUE))
    assert torch.equal(described, plain)


def test_a_prompt_edit_changes_only_what_the_prompts_disagree_on(model, caplog):
    large = draw_scene(FIRST_UNSEEN + 2, (384, 384))
    source = (large.image + 0.01 * torch.randn(384, 384)).clamp(0, 1)
    editor = model.with_source(source, prompt=SCENE.caption)
    assert torch.equal(editor(SCENE.caption).tensors, source)
    assert "changed nothing" in caplog.text
    edited = editor(BLUE).tensors
    assert is_blue(edited[0][:, large.subject]) > 0.9
    assert (edited == source)[..., ~large.subject].float().mean() > 0.8
    assert edge_f1(F.avg_pool2d(edited, 3), SCENE.image) > 0.9


def test_the_margin_of_bit_keeping_follows_the_models_own_drops():
    drops = [torch.linspace(0, 1, 1001)]
    assert [keep_margin(drops, x) for x in (1, 0.5)] == pytest.approx([0.2, 0.595])
    assert keep_margin([drops[0] / 10], 0.5) == 0.2


def test_the_principal_part_damps_each_singular_value():
    latent = torch.randn(1, 6, 4, 5)
    before, after = (torch.linalg.svdvals(x.flatten(2)) for x in (latent, principal_part(latent)))
    torch.testing.assert_close(after, before * torch.exp(-torch.arange(6.0)))


def test_a_style_moves_the_colours_and_keeps_the_layout(model):
    images = [
        model.with_style(OTHER.image, strength=x)("a red cone", batch=2).tensors
        for x in (0, 0.5, 1)
    ]
    assert torch.equal(images[0], model("a red cone", batch=2).tensors)
    plain, half, full = ((x - OTHER.image).mean((2, 3)).norm(dim=1).mean() for x in images)
    assert plain > half > full and full < 0.7 * plain
    assert edge_f1(images[2], images[0]) > 0.75


def test_the_styled_stream_attends_with_the_plain_streams_queries_and_keys(model, monkeypatch):
    layer, calls = model.backbone.transformer.blocks[2].sa, []
    attention = layer.attention
    monkeypatch.setattr(layer, "attention", lambda *x: calls.append(x) or attention(*x))

    class Watching(Runtime):
        def room(self, modules):
            return 0  # An offloaded cache is not overwritten afterwards.

    replace(model, runtime=Watching()).with_style(OTHER.image)("a red cone")
    query, keys, values = calls[-1]
    assert torch.equal(query[1::2], query[::2]) and torch.equal(keys[1::2], keys[::2])
    assert not torch.equal(values[1], values[0]) and not torch.equal(query[0], query[2])


def test_a_style_works_with_an_adapter_and_inside_a_mask(model):
    steered = model.with_adapter("canny", SCENE.image, preprocess=True)
    plain, styled = (
        x("a red cone", image_guidance=[2, 2, 2, 1, 1]).tensors
        for x in (steered, steered.with_style(OTHER.image))
    )
    assert edge_f1(styled, SCENE.image) > 0.75
    assert (styled - OTHER.image).mean((2, 3)).norm() < (plain - OTHER.image).mean((2, 3)).norm()
    inpainter = model.with_source(SCENE.image, mask=square_mask((128, 128), 40, 0)[0])
    plain, styled = (x(BLUE).tensors for x in (inpainter, inpainter.with_style(OTHER.image)))
    assert 0 < (plain != styled).any(1).sum() <= 62 * 62


def test_paint_on_a_transparent_area_shows_and_a_cut_outs_edge_stays(model):
    alpha = (torch.arange(128) < 64).float().expand(1, 1, 128, 128)
    layer = torch.cat([SCENE.image, alpha], 1)

    def alpha_after(box):
        box.of(mask := torch.zeros_like(alpha)).fill_(1)
        return model.with_source(layer, mask=mask)("a blue ball").tensors[:, 3:]

    beside = alpha_after(box := Box(40, 90, 70, 120))
    assert box.of(beside).min() == 1 and torch.equal(beside[..., :79], alpha[..., :79])
    assert torch.equal(alpha_after(Box(40, 30, 80, 70)), alpha)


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
