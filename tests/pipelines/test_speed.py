"""The work that sampling saves, and that it changes nothing else."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from ponderweaver import InfinityPipeline
from ponderweaver.conditions import filters, measures, selection
from ponderweaver.demo.scenes import FIRST_UNSEEN, draw_scene
from ponderweaver.models.infinity.quantiser import Quantiser
from ponderweaver.models.infinity.schedule import RATIOS, Schedule
from ponderweaver.models.scaleweaver.reference import Gates
from ponderweaver.pipelines.condition_cache import ConditionKV
from ponderweaver.pipelines.editing import Edit
from ponderweaver.pipelines.runtime import Runtime
from ponderweaver.pipelines.sampling import ScalePredictor
from ponderweaver.pipelines.sparsity import Sparsity, edge_tokens
from ponderweaver.pipelines.speed import SPEEDS

CPU = torch.device("cpu")
SCENE = draw_scene(FIRST_UNSEEN + 2)
EDGES = filters.canny(SCENE.image)
LEFT = (torch.arange(128) < 48).float().expand(1, 1, 128, 128)
REAL = Quantiser(Schedule.nearest(1, "1M"), 1)
SHARES = SPEEDS["sparse"].shares(13)


@pytest.fixture
def pipeline(demo_backbone):
    return InfinityPipeline(demo_backbone)


@pytest.fixture
def passes(monkeypatch):
    """The spans that the transformer runs on."""
    spans, run = [], ScalePredictor.run
    monkeypatch.setattr(ScalePredictor, "run", lambda *x: spans.append(x[1]) or run(*x))
    return spans


def test_only_a_sparse_preset_leaves_tokens_out(pipeline, passes):
    pipeline(SCENE.caption)
    pipeline(SCENE.caption, speed="sparse")
    assert [span.sizes[0] for span in passes] == [1, 4, 16, 36, 64, 1, 4, 16, 36, 36]


@pytest.mark.parametrize("ratio", RATIOS)
def test_sparse_control_holds_at_every_aspect_ratio(pipeline, ratio):
    scene = draw_scene(FIRST_UNSEEN + 2, pipeline.backbone.canvas_for((ratio, 1)))
    edges = filters.canny(scene.image)
    image = pipeline.with_adapter("canny", edges)(scene.caption, speed="sparse").tensors
    assert measures.edge_f1(filters.canny(image), edges) > 0.6


def test_tokens_on_a_conditions_edges_run(pipeline, passes):
    lines = torch.zeros(1, 3, 128, 128)
    lines[..., :112, 4::16] = 1
    pipeline.with_adapter("canny", lines)(SCENE.caption, speed="sparse")
    assert set(range(56)) <= set(passes[-1].order.tolist()) != set(range(64))


def test_a_smooth_map_has_no_edges_and_a_step_has():
    ramp = torch.linspace(0, 1, 128).expand(1, 3, 128, 128)
    assert not edge_tokens(ramp, (8, 8)).any()
    assert edge_tokens((ramp > 0.3).float(), (8, 8)).sum((0, 1, 2)).tolist() == [0, 0, 8] + [0] * 5


@pytest.mark.parametrize("patch", [1, 2])
def test_the_tokens_with_detail_are_chosen(patch):
    sparsity = Sparsity(Quantiser(REAL.schedule, patch), SHARES, CPU)
    latent = torch.full((1, 4, 64 * patch, 64 * patch), 5.0)
    latent[..., -10 * patch :, :] += torch.randn(4, 10 * patch, 64 * patch)
    assert sparsity.sizes[8:] == [576, 621, 648, 693, 828] and sparsity.choose(8, latent) is None
    cells = sparsity.cells(12, sparsity.choose(12, latent))
    assert cells[..., -10 * patch :, :].all() and cells.sum() == 828 * patch**2


def test_inpainting_runs_the_masks_tokens_and_few_others():
    gate = F.pad(torch.ones(1, 1, 10, 12), (20, 32, 4, 50))
    sparsity = Sparsity(REAL, SHARES, CPU, gate=gate)
    cells = sparsity.cells(12, sparsity.choose(12, torch.randn(1, 4, 64, 64)))
    assert cells[gate > 0].all() and cells.sum() == 126


def test_a_token_that_does_not_run_adds_nothing_or_keeps_the_sources_bits():
    quantiser = Quantiser(Schedule.nearest(1, "0.02M"), 1)
    sampled, source = torch.rand(2, 1, 4, 8, 8) > 0.5
    logits, ran = torch.zeros(1, 64, 8), (torch.arange(8) < 3).expand(1, 1, 8, 8)
    own, theirs = quantiser.residual(sampled), quantiser.residual(source)
    assert torch.equal(Edit().residual(quantiser, 4, sampled, logits, ran), own * ran)
    keeping = Edit([source] * 5, confidence={4: torch.ones(1, 4, 8, 8)})
    assert torch.equal(keeping.residual(quantiser, 4, sampled, logits, ran), own.where(ran, theirs))


def test_sparse_sampling_is_the_same_with_its_cache_offloaded(pipeline):
    class Cramped(Runtime):
        def room(self, modules):
            return 0

    images = [
        InfinityPipeline(pipeline.backbone, runtime=runtime)
        .with_adapter("canny", EDGES)(SCENE.caption, speed="sparse", image_guidance=2)
        .tensors
        for runtime in (Runtime(), Cramped())
    ]
    torch.testing.assert_close(*images)


def test_forced_scales_run_in_one_pass(pipeline, passes):
    pipeline.with_source(SCENE.image, strength=0.2)(SCENE.caption)
    assert [span.scales for span in passes] == [range(4), range(4, 5)]


def test_reference_attention_runs_only_where_its_gate_is_open(pipeline, monkeypatch):
    controlled = pipeline.with_adapter("canny", EDGES, mask=LEFT)
    controlled(SCENE.caption)

    def run():
        with FlopCounterMode(display=False) as counter:
            return controlled(SCENE.caption).tensors, counter.get_total_flops()

    gated, fewer = run()
    start = Gates.__init__
    monkeypatch.setattr(Gates, "__init__", lambda *x: start(*x) or x[0].rows.clear())
    everywhere, more = run()
    torch.testing.assert_close(gated, everywhere, atol=1e-4, rtol=0)
    assert fewer < more


@pytest.mark.parametrize(("room", "stays"), [(1e12, True), (3e7, False)])
def test_a_conditions_keys_stay_on_the_device_only_while_they_fit(pipeline, room, stays):
    class Limited(Runtime):
        def room(self, modules):
            return room if modules else room / 4

    runtime = Limited()
    controlled = InfinityPipeline(pipeline.backbone, runtime=runtime).with_adapter("canny", EDGES)
    for _ in range(2):
        controlled(SCENE.caption)
        assert sum(isinstance(x, ConditionKV) for x in runtime.resident) == stays


def test_a_photograph_is_preprocessed_once_for_a_batch(pipeline):
    calls = []
    controlled = pipeline.with_adapter(
        "canny", SCENE.image, preprocess=lambda x: calls.append(1) or filters.canny(x)
    )
    controlled(SCENE.caption, batch=3)
    assert len(calls) == 1


def test_a_large_map_is_routed_as_by_its_pixels(monkeypatch):
    hint, found = F.interpolate(EDGES, scale_factor=8.0), []
    for block in (selection.BLOCK, 1):
        monkeypatch.setattr(selection, "BLOCK", block)
        found.append(selection.patch_information(selection.pixel_information(hint), (32, 32)))
    torch.testing.assert_close(*found)
