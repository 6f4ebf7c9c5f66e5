"""What the nodes show besides their result: selection sheets, fitted maps and scores."""

import pytest
import torch

from in_process import Call, installed
from sheets import colours, image_panels

RED, GREEN, WHITE = (1, 0, 0), (0, 1, 0), (1, 1, 1)
IMAGE, DEPTH, SUBJECT = (Call("DrawDemoScene", i, scene=2) for i in (0, 1, 3))
EDGES = Call("PreprocessCondition", image=IMAGE)
VAR = Call("LoadVARBackbone", transformer="demo")
STEERED = Call("ApplyReferenceAttention", model=VAR, adapter="demo canny", image=EDGES)
FLUX, CLIP, VAE = (Call("LoadDemoFlux", i) for i in range(3))
TEXT = Call("PonderTextEncode", clip=CLIP, text="a red cone")
DRAWN = Call("MultiConditionPatchAdapter", image=Call("ImageInvert", image=EDGES))
WIDE = {"samples": torch.zeros(1, 16, 8, 16)}
PONDER = {"model": FLUX, "control_net": Call("LoadPonderControlNet", control_net="demo")}
PONDER |= {"conditions": DRAWN, "positive": TEXT, "latent_image": WIDE}
UNION = {"positive": TEXT, "negative": TEXT, "control_net": Call("LoadDemoControlNet")}
UNION |= {"conditions": DRAWN, "vae": VAE}


@pytest.fixture(scope="module")
def nodes(comfyui, tmp_path_factory):
    with installed(tmp_path_factory.mktemp("outputs")) as found:
        yield found


def colours_by_scale(nodes, model, **settings):
    sheet = nodes.run("ScaleWeaverSampler", model=model, **settings)[1]
    return [colours(x.movedim(-1, 0)) for x in image_panels(sheet)]


def test_what_a_source_forces_is_shown_as_forced(nodes):
    def edited(**source):
        return colours_by_scale(nodes, Call("ApplySourceImage", model=STEERED, **source))

    assert edited(image=IMAGE, strength=0.6) == [{WHITE}] * 2 + [{RED}] * 3
    assert edited(image=IMAGE, strength=0) == [{WHITE}] * 5
    first, *_, last = edited(image=IMAGE, mask=SUBJECT)
    assert first == {WHITE} and last == {WHITE, RED}


def test_a_skipped_scale_follows_no_condition(nodes):
    assert colours_by_scale(nodes, STEERED, speed="skip fine detail")[-2:] == [{RED}, {(0, 0, 0)}]


def test_summed_conditions_each_keep_their_colour(nodes):
    both = Call("ApplyReferenceAttention", model=STEERED, adapter="demo depth", image=DEPTH)
    assert colours_by_scale(nodes, both) == [{RED, GREEN}] * 5


@pytest.mark.parametrize("sampler", ["dpm_2", "heun", "dpmpp_sde"])
def test_a_sampler_that_looks_between_steps_gives_one_map_a_step(nodes, sampler):
    sheet = nodes.run("PonderSampler", **PONDER, steps=4, sampler_name=sampler, start=0.35)[1]
    assert image_panels(sheet).flatten(1).any(1).tolist() == [False, False, True, True]


def test_the_flux_nodes_give_a_drawing_as_the_net_receives_it(nodes):
    wanted = nodes.value(EDGES)[:, 32:96]
    assert torch.equal(nodes.run("PonderSampler", **PONDER, steps=1)[2], wanted)
    assert torch.equal(
        nodes.run("ApplyConditionSet", **UNION, preview_steps=1, latent=WIDE)[3], wanted
    )


def test_the_var_sampler_gives_the_map_that_it_encodes_even_at_strength_0(nodes, monkeypatch):
    backbone, encoded = type(nodes.value(VAR).backbone), []
    encode = backbone.encode
    monkeypatch.setattr(backbone, "encode", lambda *x: encoded.append(x[1]) or encode(*x))
    edges = Call("PreprocessCondition", image=torch.rand(1, 300, 450, 3).round(), low=20, high=40)
    for strength in (1, 0):
        model = Call(STEERED.node, **STEERED.inputs | {"image": edges, "strength": strength})
        maps = nodes.run("ScaleWeaverSampler", model=model)[2]
        assert maps.any() and torch.equal(maps.movedim(-1, 1), encoded[0])


def test_apply_condition_set_plans_nothing_unless_asked(nodes, monkeypatch):
    monkeypatch.setattr("ponderweaver.nodes.apply_set.UnionPlan", None)
    assert not len(image_panels(nodes.run("ApplyConditionSet", **UNION)[2]))


def test_an_enlarged_image_scores_as_it_did_at_the_generated_size(nodes):
    large = nodes.value(EDGES).repeat_interleave(8, 1).repeat_interleave(8, 2)
    scores = []
    for side in (0, 1024):
        image = nodes.run("ScaleWeaverSampler", model=STEERED, width=side, height=side)[0]
        inputs = {"image": image, "condition": large, "depth_model": "demo"}
        scores.append(nodes.run("ConditionFidelity", **inputs)[0])
    assert scores[0] > 0.8 and scores[1] == pytest.approx(scores[0], abs=0.03)
