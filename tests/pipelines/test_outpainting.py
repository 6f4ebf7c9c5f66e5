"""Outpainting, on the small models."""

import pytest
import torch

from edit_scenes import BLUE, OTHER, SCENE, textured
from ponderweaver import InfinityPipeline
from ponderweaver.conditions import measures
from ponderweaver.conditions.geometry import Box
from ponderweaver.pipelines.editing import Edit, depth_into
from research.measure_editing import (
    continued_background,
    edge_fill,
    padded,
)
from research.measure_photo_editing import MINIATURE, seam_step


@pytest.mark.parametrize("sides", [(64, 0, 0, 0), (32, 32, 32, 32)])
def test_outpainting_departs_from_the_edges_fill_as_strength_rises(model, sides):
    given, filled = padded(SCENE.image, sides), edge_fill(model, SCENE.image, sides)
    untouched, *images = (
        model.with_source(**given, mask_strength=x)(BLUE).tensors for x in (0, 0.2, 0.6, 1)
    )
    errors = [measures.squared_error(image, filled).item() for image in images]
    assert torch.equal(untouched, given["image"]) and errors == sorted(set(errors))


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


def test_a_source_prompt_leaves_no_padding_unfilled(model):
    given = padded(OTHER.image, (64, 0, 0, 0))
    plain, described = (model.with_source(**given, prompt=x)(BLUE).tensors for x in ("", BLUE))
    assert torch.equal(described, plain)
