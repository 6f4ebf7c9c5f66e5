"""The baseline computes the same model as the pack, and the memory plan covers what is used."""

import re

import pytest
import torch

from baseline_infinity import BaselineInfinity, BaselineVAE
from infinity_cases import InfinityCase
from instruments import META
from memory import generation_stages
from ponderweaver import demo
from ponderweaver.models.infinity.loading import load_vae
from ponderweaver.models.infinity.quantiser import Quantiser
from ponderweaver.models.infinity.schedule import Schedule
from ponderweaver.models.infinity.text import TextEncoder
from ponderweaver.models.precision import TYPES
from ponderweaver.pipelines.request import Request
from ponderweaver.training.recipe import OVERNIGHT
from ponderweaver.training.scaleweaver.loss import teacher_forced_logits
from released_files import wide_t5
from tiny import new_objective, saved_and_loaded, tiny_transformer
from training_cost import Setting, project_step
from var_rig import Case, plain_adapter
from weights import CASES, model_keys, synthetic_checkpoint


def baseline():
    return BaselineInfinity(synthetic_checkpoint(model_keys("tiny_2b")).tensors, torch.float32)


def forced_logits(texts, weights, quantiser, bits, conditions=()):
    seen = []

    def choose(scale, logits):
        seen.append(logits)
        return bits[scale]

    baseline().sample(torch.stack(texts)[:, None], weights, quantiser, choose, conditions)
    return torch.cat(seen, dim=1)


def test_the_baseline_passes_a_parity_case():
    case = InfinityCase(CASES / "infinity", "a_square")
    text, bits = case.input("text"), [grid >= 0 for grid in case.grids("forced_bits")]
    logits = forced_logits(
        [text, baseline().w["cfg_uncond"][: len(text)]], (4, -3), case.quantiser, bits
    )
    bound = case.case["outputs"]["logits"]["atol"]
    torch.testing.assert_close(logits[0] / 0.5, case.expected["logits"], atol=bound, rtol=0)


@torch.no_grad()
def test_the_baseline_and_the_pack_agree_with_an_adapter(tmp_path):
    quantiser, objective = (
        Quantiser(Schedule.nearest(1, "0.02M"), 1),
        new_objective(tiny_transformer()),
    )
    (latent, hint), text = torch.randn(2, 1, 32, 8, 8), torch.randn(5, 512)
    span = objective.backbone.span(quantiser.schedule, range(5), latent.device)
    inputs, hooks = (
        quantiser.teacher_forcing(latent)[0],
        objective.hooks(hint, quantiser, span),
    )
    ours = teacher_forced_logits(objective.backbone, inputs, [text], span, hooks)
    condition = (
        plain_adapter(saved_and_loaded(objective, tmp_path)),
        quantiser.condition_tokens(hint),
    )
    bits = [scale.bits for scale in quantiser.quantise(latent)]
    sampled = forced_logits([text], (1,), quantiser, bits, [condition])
    trained = baseline().training_logits(text[None], inputs, quantiser.schedule, *condition)
    torch.testing.assert_close((sampled, trained), (ours, ours), atol=1e-4, rtol=0)


def test_the_baseline_vae_is_the_packs():
    checkpoint, image = synthetic_checkpoint(model_keys("tiny_vae_d14")), torch.rand(1, 3, 32, 48)
    ours, theirs = load_vae(checkpoint), BaselineVAE(checkpoint.tensors, torch.float32)
    pair = (vae.decode(vae.encode(image)) for vae in (ours, theirs))
    torch.testing.assert_close(*pair, atol=1e-4, rtol=0)


def test_the_default_2b_workflow_with_an_adapter_fits_a_12_gb_gpu():
    stages = generation_stages(Case(conditions=1, image_guidance=Request.image_guidance))
    assert max(stage["weights"] + stage["working"] for stage in stages) < 10.5e9


@pytest.mark.parametrize(("room", "speed"), [(1e12, "exact"), (0, "exact"), (1e12, "sparse")])
def test_the_plan_covers_the_memory_of_the_2b_with_an_adapter(room, speed):
    for stage in generation_stages(Case(conditions=1, speed=speed), room=room):
        assert stage["working"] <= stage["planned"] <= 1.5 * stage["working"] + 3e8


@pytest.mark.parametrize("dtype", TYPES.values())
def test_the_benchmarks_text_encoder_has_the_products_types(dtype):
    product = TextEncoder.load(demo.FOLDER / demo.TEXT_ENCODER, dtype).encoder.state_dict()
    with META:
        own = wide_t5(1, dtype)[1].state_dict()
    # The demo's feed-forward layers have no gate.
    expected = {key: product[re.sub(r"wi_\d", "wi", key)].dtype for key in own}
    assert {key: x.dtype for key, x in own.items()} == expected


@pytest.mark.parametrize("memory", [24 << 30, 1 << 30])
def test_a_training_plan_covers_the_counted_work_and_memory(memory):
    step = project_step(Setting(OVERNIGHT, memory), depth=4)
    assert step.planned_flops == pytest.approx(step.image.counts.flops, rel=0.1)
    assert step.peak <= step.planned_peak <= 1.5 * step.peak
