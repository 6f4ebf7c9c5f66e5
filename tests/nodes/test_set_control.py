"""Apply Condition Set on the host's own ControlNet classes, beside its own nodes."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from in_process import installed
from sheets import image_panels
from stock_nets import randomised, tiny_sd

KINDS = ("depth", "canny", "pose")
LEFT = (torch.arange(64) < 32).float().expand(1, 64, 64)


def noise(seed, batch=1, size=(64, 64)):
    return torch.rand(batch, *size, 3, generator=torch.Generator().manual_seed(seed))


MAPS = {kind: noise(seed) for seed, kind in enumerate(KINDS)}


class Family(SimpleNamespace):
    """A `model`, `net`, `text` and `vae`, with the `nodes` that run them."""

    def ours(self, members, policy="auto", prompts=None, net=None, **widgets):
        conditions = None
        for kind, own in members.items():
            inputs = {"image": MAPS.get(kind), "policy": policy, "invert": "no"} | own
            (conditions,) = self.nodes.run(
                "MultiConditionPatchAdapter", kind=kind, conditions=conditions, **inputs
            )
        positive, negative = prompts or self.prompts
        inputs = {"positive": positive, "negative": negative, "vae": self.vae} | widgets
        return self.nodes.run(
            "ApplyConditionSet", control_net=net or self.net, conditions=conditions, **inputs
        )

    def stock(self, members, prompts=None, net=None):
        positive, negative = prompts or self.prompts
        for kind, own in members.items():
            positive, negative = self.nodes.run(
                "ControlNetApplyAdvanced",
                **{"positive": positive, "negative": negative, "control_net": net or self.net},
                **{"image": own.get("image", MAPS[kind]), "strength": own.get("strength", 1.0)},
                **{"start_percent": own.get("start", 0.0), "end_percent": own.get("end", 1.0)},
                vae=self.vae,
            )
        return positive, negative

    @property
    def prompts(self):
        return self.text, [[-context, extras] for context, extras in self.text]

    def sample(self, prompts, batch=1, cells=(8, 8), **changes):
        channels = self.model.model.latent_format.latent_channels
        widgets = {"seed": 0, "steps": 2, "cfg": 1.0, "sampler_name": "euler"} | changes
        return self.nodes.run(
            "KSampler",
            **{"model": self.model, "positive": prompts[0], "negative": prompts[1]},
            latent_image={"samples": torch.zeros(batch, channels, *cells)},
            scheduler="simple",
            **widgets,
        )[0]["samples"]

    def calls(self, prompts, net=None, **changes):
        """Return the keyword arguments of each run of the net."""
        seen, module = [], (net or self.net).control_model
        with module.register_forward_pre_hook(lambda *x: seen.append(x[2]), with_kwargs=True):
            self.sample(prompts, **changes)
        return seen


def random_union(**options):
    from ponderweaver import demo
    from ponderweaver.files.checkpoints import read_checkpoint
    from ponderweaver.nodes.host.flux import as_control_net, build_union

    shape = read_checkpoint(demo.FOLDER / demo.FLUX).settings["shape"]
    shape |= {"depth": 1, "depth_single_blocks": 1}
    return as_control_net(randomised(build_union(shape, torch.float32, **options)))


@pytest.fixture(scope="module")
def nodes(comfyui, tmp_path_factory):
    with installed(tmp_path_factory.mktemp("set_control")) as found:
        yield found


@pytest.fixture(scope="module")
def flux(nodes):
    model, clip, vae = nodes.run("LoadDemoFlux")
    (text,) = nodes.run("CLIPTextEncode", clip=clip, text="a red ball")
    return Family(nodes=nodes, model=model, net=random_union(), text=text, vae=vae)


@pytest.fixture(scope="module")
def sd(nodes):
    model, net, text = tiny_sd()
    return Family(nodes=nodes, model=model, net=net, text=text, vae=None)


@pytest.fixture(params=["flux", "sd"])
def family(request):
    return request.getfixturevalue(request.param)


def error(found, wanted):
    return ((found - wanted).abs().max() / wanted.abs().max()).item()


@pytest.mark.parametrize(
    "run",
    [
        {"cfg": 2.0, "batch": 2},
        {"cells": (7, 9), "sampler_name": "heun"},
        {"steps": 4, "denoise": 0.5},
    ],
    ids=str,
)
def test_sum_equals_the_stock_chain(family, run):
    members = {
        "depth": {"strength": 0.8, "image": noise(5, run.get("batch", 1), (90, 70))},
        "canny": {"strength": 0.3, "start": 0.5},
        "pose": {"end": 0.5},
    }
    stock = family.sample(family.stock(members), **run)
    assert error(family.sample(family.ours(members, "sum"), **run), stock) < 1e-5
    assert error(family.sample(family.stock({"depth": members["depth"]}), **run), stock) > 1e-3


def test_it_chains_with_stock_controls_on_either_side(sd):
    depth, canny, pose = ({kind: {}} for kind in KINDS)
    mixed = sd.stock(pose, sd.ours(canny, prompts=sd.stock(depth))[:2])
    assert error(sd.sample(mixed), sd.sample(sd.stock(depth | canny | pose))) < 1e-5


@pytest.mark.parametrize("policy", ["alternate", "content", "first", "blend"])
def test_a_lone_condition_equals_the_stock_node(family, policy):
    members = {"depth": {"strength": 0.6}}
    blank = {"pose": {"image": 0 * MAPS["pose"]}, "canny": {"strength": 0.0}}
    found = family.sample(family.ours(blank | members, policy))
    assert error(found, family.sample(family.stock(members))) < 1e-5


def test_alternate_shows_whole_maps_layout_first_as_its_selection_says(sd):
    *prompts, selection, _ = sd.ours({"canny": {}, "depth": {}}, "alternate", preview_steps=6)
    hints = [call["hint"].movedim(1, -1) for call in sd.calls(prompts, steps=6)]
    shown = [next(kind for kind, x in MAPS.items() if torch.equal(x, hint)) for hint in hints]
    assert shown[0] == "depth" and shown[-1] == "canny" and shown.count("canny") == 3
    assert image_panels(selection)[..., 0].mean((1, 2)).tolist() == [
        kind == "canny" for kind in shown
    ]


def test_separate_masks_share_one_pass(sd):
    left = LEFT[:, :24]
    one, other = (noise(seed, size=left.shape[1:]) for seed in (1, 2))
    members = {"depth": {"mask": left, "image": one}, "canny": {"mask": 1 - left, "image": other}}
    (call,) = sd.calls(sd.ours(members, "alternate"), steps=1, cells=(3, 8))
    wanted = torch.where(left[..., None] > 0, one, other)
    torch.testing.assert_close(call["hint"].movedim(1, -1), wanted)


def first_residual(family, prompts):
    """Return what the model is given for its first block, as (batch, channels, height, width)."""
    seen, module = [], family.model.model.diffusion_model

    def keep(_, __, given):
        seen.append((given["control"]["input"] or given["control"]["output"])[0].clone())

    with module.register_forward_pre_hook(keep, with_kwargs=True):
        family.sample(prompts, steps=1)
    return seen[0] if seen[0].ndim == 4 else seen[0].mT.unflatten(2, (4, 4))


def test_a_mask_and_a_strength_scale_the_nets_output_in_place(family):
    same = {"image": MAPS["depth"]}
    whole = first_residual(family, family.ours({"depth": {}})).chunk(2, -1)
    members = {"depth": {"mask": LEFT, "strength": 0.8}}
    right = {"canny": same | {"mask": 1 - LEFT, "strength": 0.3}}
    for given_set, factors in ((members, (0.8, 0)), (members | right, (0.8, 0.3))):
        halves = first_residual(family, family.ours(given_set, "alternate")).chunk(2, -1)
        for half, full, factor in zip(halves, whole, factors, strict=True):
            torch.testing.assert_close(half, factor * full, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("policy", "passes"), [("content", 1), ("alternate", 1), ("blend", 3)])
def test_each_map_is_encoded_once(flux, monkeypatch, policy, passes):
    encoded, encode = [], flux.vae.encode
    monkeypatch.setattr(flux.vae, "encode", lambda x: encoded.append(x) or encode(x))
    prompts = flux.ours({kind: {} for kind in KINDS}, policy)
    assert len(flux.calls(prompts, steps=3)) == 3 * passes and len(encoded) == 3
    assert not prompts[0][0][1]["control"].plans


def test_a_net_that_takes_a_type_gets_one_kind_per_pass(flux):
    net = random_union(num_union_modes=7)
    members = {"depth": {"mask": LEFT}, "canny": {"mask": 1 - LEFT}}
    calls = flux.calls(flux.ours(members, "alternate", net=net), net, steps=1)
    assert sorted(call["control_type"] for call in calls) == [[0], [2]]
    net.set_extra_arg("control_type", [1])
    calls = flux.calls(flux.ours(members, "alternate", net=net), net, steps=1)
    assert [call["control_type"] for call in calls] == [[1]]


def test_sdxl_union_gets_the_hosts_type_numbers(sd):
    from comfy.cldm.control_types import UNION_CONTROLNET_TYPES

    from ponderweaver.conditions.sets import Condition, ConditionSet
    from ponderweaver.nodes.host.set_control import control_types

    names = {"pose": "openpose", "depth": "depth", "soft_edge": "hed", "canny": "canny"}
    numbers = {key.split("/")[0]: (x,) for key, x in UNION_CONTROLNET_TYPES.items()}
    conditions = ConditionSet(tuple(Condition(kind, torch.ones(1, 3, 8, 8)) for kind in names))
    net = tiny_sd(union_controlnet_num_control_type=6)[1]
    assert control_types(net, conditions) == [numbers[name] for name in names.values()]
    assert control_types(sd.net, conditions) == [None] * 4


@settings(max_examples=5)
@given(st.integers(2, 11), st.integers(2, 11), st.sampled_from(["content", "alternate", "auto"]))
def test_each_image_of_any_size_follows_its_own_maps(sd, height, width, policy):
    def sampled(other):
        images = torch.cat([MAPS["depth"], other])
        members = {"depth": {"image": images}, "canny": {"mask": LEFT, "strength": 0.5}}
        prompts = sd.ours(members, policy, preview_steps=1)
        return sd.sample(prompts, batch=2, cells=(height, width), steps=1, cfg=2.0)

    one, other = sampled(noise(7)), sampled(noise(8))
    assert error(one[0], other[0]) < 1e-5 < error(one[1], other[1])


def test_what_cannot_be_served_is_refused_at_the_node(flux):
    import comfy.controlnet

    members, adapter = {"depth": {}}, comfy.controlnet.T2IAdapter(None, 3, 8, "area")
    for changes, cause in (
        ({"vae": None}, "Connect the model's VAE"),
        ({"policy": "learned"}, "needs a PixelPonder"),
        ({"net": adapter}, "this is a T2IAdapter"),
    ):
        with pytest.raises(ValueError, match=cause):
            flux.ours(members, **changes)
