"""Style from a reference image, on the demo models."""

from dataclasses import replace

import torch

from edit_scenes import BLUE, OTHER, SCENE
from ponderweaver.pipelines.runtime import Runtime
from ponderweaver.pipelines.style import principal_part
from research.measure_editing import (
    edge_f1,
    square_mask,
)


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
