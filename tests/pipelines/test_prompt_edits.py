"""Prompt edits, on the demo models."""

import pytest
import torch
import torch.nn.functional as F

from edit_scenes import BLUE, SCENE, is_blue, textured
from ponderweaver.demo.scenes import FIRST_UNSEEN, draw_scene
from ponderweaver.pipelines.editing import disagreement, keep_margin
from research.measure_editing import (
    edge_f1,
)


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
