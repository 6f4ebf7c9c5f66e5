"""Every input of every node has an effect.

A row is (input, changed value, effect, other inputs that it needs). The last two are optional.
"""

import cv2
import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy import ndimage

from in_process import Call, installed
from ponderweaver.demo.scenes import FIRST_UNSEEN, draw_scene
from settings import Like, Refusal, Refused, cases, differs, first_step, has_rank, same, write_data
from sheets import image_panels

IMAGE, DEPTH, OTHER = (Call("DrawDemoScene", i, scene=n) for i, n in ((0, 2), (1, 2), (0, 3)))
EDGES, OTHER_EDGES = (Call("PreprocessCondition", image=x) for x in (IMAGE, OTHER))
DRAWING = Call("ImageInvert", image=EDGES)
GREY = Call("PreprocessCondition", image=IMAGE, kind="grey")
NOISE = torch.rand(1, 32, 32, 3, generator=torch.Generator().manual_seed(0))
LEFT = (torch.arange(128) < 32).float().expand(1, 128, 128)
DESCRIBED = {"source_prompt": "a red cone"}
ADD = "MultiConditionPatchAdapter"
CANNY, OTHER_CANNY = (Call(ADD, image=x, kind="canny") for x in (EDGES, OTHER_EDGES))
DEPTH_SET = Call(ADD, image=DEPTH, kind="depth")
WIDE_SET = Call(ADD, image=torch.ones(1, 64, 256, 3), kind="depth")

VAR = Call("LoadVARBackbone", transformer="demo")
OTHER_VAR = Call("LoadVARBackbone", transformer="demo", vae="other_vae.safetensors")
DOUBLED = Call("LoadVARBackbone", transformer="doubled_logits.safetensors")
STEERED = Call("ApplyReferenceAttention", model=VAR, adapter="demo canny", image=EDGES)
READS_SET = Call("ApplyReferenceAttention", model=VAR, adapter="demo canny")

FLUX, CLIP, VAE = (Call("LoadDemoFlux", i) for i in range(3))
NET = Call("LoadPonderControlNet", control_net="demo")
HALVED_NET = Call("LoadPonderControlNet", control_net="halved.safetensors")
CONTROLLED = Call("ApplyPonderControl", model=FLUX, control_net=NET, conditions=DEPTH_SET)
RED, BLUE = (Call("PonderTextEncode", clip=CLIP, text=f"a {x} ball") for x in ("red", "blue"))
LATENT = Call("PonderEmptyLatent", control_net=NET, conditions=CANNY)
UNION = Call("LoadDemoControlNet")
RUN = {"data": "scenes", "steps": 1, "batch_size": 2, "micro_batch": 2, "depth_model": "demo"}

# The inputs that each node's cases start from.
USUAL = {
    "LoadVARBackbone": {"transformer": "demo"},
    "ApplyReferenceAttention": STEERED.inputs,
    "ApplySourceImage": {"model": VAR, "image": IMAGE},
    "ApplyStyleReference": {"model": VAR, "image": OTHER},
    "ScaleWeaverSampler": {"model": VAR},
    ADD: {"image": EDGES, "kind": "canny", "conditions": DEPTH_SET},
    "LoadPonderControlNet": NET.inputs,
    "ApplyPonderControl": CONTROLLED.inputs | {"conditions": CANNY},
    "PonderSampler": {"model": FLUX, "control_net": NET, "conditions": CANNY}
    | {"positive": RED, "latent_image": LATENT, "steps": 2},
    "ApplyConditionSet": {"positive": RED, "negative": RED, "control_net": UNION, "vae": VAE}
    | {"conditions": CANNY, "preview_steps": 2},
    "PonderTextEncode": RED.inputs,
    "PonderEmptyLatent": LATENT.inputs,
    "PreprocessCondition": {"image": NOISE, "depth_model": "demo"},
    "ConditionFidelity": {"image": IMAGE, "condition": EDGES, "depth_model": "demo"},
    "TrainScaleWeaverAdapter": RUN | {"model": VAR, "kind": "depth"},
    "TrainPonderControlNet": RUN | {"clip": CLIP, "vae": VAE, "flux": "demo", "kinds": "depth"},
    "DrawDemoScene": {},
}


def sample_var(nodes, outputs):
    return nodes.run("ScaleWeaverSampler", model=outputs[0])


def sample_flux(nodes, **changes):
    return nodes.run("PonderSampler", **USUAL["PonderSampler"] | changes)


def sample_counting_rounds(nodes, outputs):
    """Return the sampler's outputs, then how many rounds the selector ran."""
    rounds, head = [], nodes.value(NET).selector.composed_score
    with head.register_forward_hook(lambda *_: rounds.append(1)):
        return *sample_flux(nodes, conditions=outputs[0]), len(rounds)


def sample_stock(nodes, outputs, **changes):
    settings = {"seed": 0, "steps": 2, "cfg": 1, "sampler_name": "euler", "scheduler": "simple"}
    inputs = {"model": outputs[0], "positive": RED, "negative": RED, "latent_image": LATENT}
    return nodes.run("KSampler", **settings | inputs | changes)


def sample_guided(nodes, outputs):
    """Return the latent from a node's two prompts, and its selection maps."""
    positive, negative, selection, _ = outputs
    return sample_stock(nodes, [FLUX], positive=positive, negative=negative, cfg=2), selection


def last_run(nodes, _):
    """Return the weights that were written last, and their run's sample names."""
    file = max(nodes.base.glob("models/*/*.safetensors"), key=lambda x: x.stat().st_mtime_ns)
    samples = nodes.base.glob(f"output/**/{file.stem}/sample_*.png")
    named = file.stem == "chosen"
    return {"weights": load_file(file), "samples": sorted(x.name for x in samples), "named": named}


# How to get a result that can be compared, for nodes whose outputs cannot.
RESULTS = {
    "LoadVARBackbone": sample_var,
    "ApplyReferenceAttention": sample_var,
    "ApplySourceImage": sample_var,
    "ApplyStyleReference": sample_var,
    ADD: sample_counting_rounds,
    "LoadPonderControlNet": lambda nodes, x: sample_flux(nodes, control_net=x[0]),
    "ApplyPonderControl": sample_stock,
    "ApplyConditionSet": sample_guided,
    "TrainScaleWeaverAdapter": last_run,
    "TrainPonderControlNet": last_run,
}


def shape(*wanted):
    return lambda x, _: x[0].shape == wanted


def acts(*wanted):
    """The effect that control acts on exactly these scales or steps, by the selection maps."""
    return lambda x, _: image_panels(x[1]).flatten(1).any(1).tolist() == list(map(bool, wanted))


def changes_up_to(column):
    """The effect that the source, scene 2, changes in exactly this many columns."""
    source = draw_scene(FIRST_UNSEEN + 2).image.movedim(1, -1)
    return lambda x, _: (x[0] != source).any(3).any(1).sum() == column


def red(outputs):
    """Return where canny is chosen."""
    return image_panels(outputs[1])[..., 0]


def only_left(x, _):
    left, right = red(x).tensor_split([red(x).shape[2] // 2], dim=2)
    return left[-1].any() and not right[-1].any()


def in_large_patches(x, _):
    patches = red(x).unfold(1, 32, 32).unfold(2, 32, 32).flatten(3)
    return red(x).any() and (patches == patches[..., :1]).all()


def opencv_canny(low, high):
    edges = cv2.Canny((255 * NOISE[0]).round().byte().numpy(), low, high)
    return lambda x, _: torch.equal(x[0][0, ..., 0], torch.from_numpy(edges) / 255)


def blurred(x, _):
    wanted = ndimage.gaussian_filter(NOISE.numpy(), (0, 2, 2, 0), mode="mirror")
    return torch.allclose(x[0], torch.from_numpy(wanted), atol=1e-6)


def perfect(kind, name, value, **others):
    """Return the row in which an image scores perfectly against its own map, made likewise."""
    own = Call("PreprocessCondition", image=NOISE, kind=kind, **others | {name: value})
    best = pytest.approx(float(kind == "canny"), abs=1e-9)
    given = {"image": NOISE, "kind": kind, "condition": own, "tolerance": 0} | others
    return name, value, lambda x, _: x[0] == best, given


class Stub:
    """Stands for a CLIP or a VAE, and refuses to be used."""

    def __getattr__(self, name):
        raise ValueError("the stub was used")


STUB, USED = Stub(), Refused("the stub was used")
CASES = [
    *cases(
        "LoadVARBackbone",
        ("transformer", "doubled_logits.safetensors"),
        ("vae", "other_vae.safetensors"),
        ("text_encoder", "other"),
        ("precision", "fp8"),
        ("budget", "0.06M", shape(1, 256, 256, 3)),
    ),
    *cases(
        "ApplyReferenceAttention",
        ("model", OTHER_VAR),
        ("adapter", "halved.safetensors"),
        ("kind", "depth", Refused("reads canny")),
        ("strength", 0.5, Like({"adapter": "halved.safetensors"})),
        ("start", 0.4, acts(0, 0, 1, 1, 1)),
        ("end", 0.4, acts(1, 1, 0, 0, 0)),
        ("image", OTHER_EDGES),
        ("mask", LEFT, only_left),
        ("invert", "no", differs, {"image": DRAWING}),
    ),
    *cases(
        "ApplySourceImage",
        ("model", OTHER_VAR),
        ("image", OTHER),
        ("strength", 1.0, Like({"strength": 1.0, "image": OTHER})),
        ("source_prompt", "a red cone", differs, {"strength": 0.8}),
        ("mask", LEFT, differs, {"strength": 1.0}),
        ("mask_strength", 0.0, Like({"mask": None, "strength": 0.0}), {"mask": LEFT}),
        ("prompt_strength", 0.0, Like({"source_prompt": "", "strength": 0.0}), DESCRIBED),
        ("grow", 20, changes_up_to(32 + 20 + 8), {"mask": LEFT}),
        ("feather", 0, changes_up_to(32 + 3), {"mask": LEFT}),
        ("context", 4, differs, {"mask": LEFT}),
    ),
    *cases(
        "ApplyStyleReference",
        ("model", OTHER_VAR),
        ("image", IMAGE),
        ("strength", 0.0, Like({"strength": 0.0, "image": IMAGE})),
        ("keep_layout", False),
    ),
    *cases(
        "ScaleWeaverSampler",
        ("model", STEERED),
        ("prompt", "a blue box"),
        ("negative", "a box", Like({"prompt": "a box", "text_guidance": 1}), {"text_guidance": 0}),
        ("width", 96, shape(1, 64, 96, 3), {"height": 64}),
        ("height", 96, shape(1, 96, 64, 3), {"width": 64}),
        ("batch_size", 2, lambda x, usual: len(x[0]) == 2 and same(x[0][:1], usual[0])),
        ("seed", 1),
        ("text_guidance", 1.0),
        ("image_guidance", 2.0, differs, {"model": STEERED}),
        ("temperature", 1.0, Like({"model": VAR, "temperature": 0.5}), {"model": DOUBLED}),
        ("top_p", 0.5, Like({"top_p": 0.5, "temperature": 2, "seed": 1})),
        ("speed", "skip fine guidance", Like({"text_guidance_per_scale": "3 3 3 3 1"})),
        ("conditions", OTHER_CANNY, differs, {"model": READS_SET, "conditions": CANNY}),
        ("text_guidance_per_scale", "5 1", Like({"text_guidance_per_scale": "5 4 3 2 1"})),
        ("image_guidance_per_scale", "2 2 2 2 2", Like({"image_guidance": 2}), {"model": STEERED}),
        ("temperature_per_scale", "2 2 2 2 2", Like({"temperature": 2})),
    ),
    *cases(
        ADD,
        ("image", OTHER_EDGES),
        ("kind", "pose", lambda x, _: image_panels(x[1])[..., 2].any() and not red(x).any()),
        ("weight", 10.0, lambda x, usual: red(x).sum() > red(usual).sum()),
        ("start", 0.3, acts(0, 1), {"conditions": None}),
        ("end", 0.3, acts(1, 0), {"conditions": None}),
        ("patch_size", "8", in_large_patches),
        (
            "policy",
            "blend",
            lambda x, _: abs(red(x).mean() - 0.5) < 0.02 and red(x)[:, :8, :8].std() > 0.4,
        ),
        ("rounds", 4, lambda x, _: x[-1] == 4 * USUAL["PonderSampler"]["steps"]),
        ("mask", LEFT, only_left),
        ("invert", "no", differs, {"image": DRAWING}),
        ("conditions", None, lambda x, _: red(x).all()),
        ("strength", 0.5, lambda x, usual: differs(x[0], usual[0]), {"conditions": None}),
        ("strength_curve", "1 0", acts(1, 0), {"conditions": None}),
    ),
    *cases(
        "ApplyConditionSet",
        ("positive", BLUE),
        ("negative", BLUE),
        ("control_net", NET, Refused("needs a ControlNet")),
        ("conditions", OTHER_CANNY),
        ("strength", 0.5, Like({"conditions": Call(ADD, image=EDGES, strength=0.5)})),
        ("start", 0.3, acts(0, 1)),
        ("end", 0.3, acts(1, 0)),
        ("preview_steps", 3, acts(1, 1, 1)),
        ("latent", {"samples": torch.zeros(1, 16, 8, 16)}),
        ("vae", None, Refused("Connect the model's VAE")),
    ),
    *cases("LoadPonderControlNet", ("control_net", "halved.safetensors"), ("precision", "fp8")),
    *cases(
        "ApplyPonderControl PonderSampler",
        ("model", CONTROLLED),
        ("control_net", HALVED_NET),
        ("conditions", OTHER_CANNY),
        ("strength", 0.4, Like({"control_net": HALVED_NET})),
    ),
    *cases("ApplyPonderControl", ("start", 0.3), ("end", 0.3)),
    *cases(
        "PonderSampler",
        ("start", 0.3, acts(0, 1)),
        ("end", 0.3, acts(1, 0)),
        ("positive", BLUE),
        ("latent_image", {"samples": torch.zeros(1, 16, 8, 12)}),
        ("seed", 1),
        ("steps", 3, acts(1, 1, 1)),
        ("cfg", 2.0),
        ("sampler_name", "heun"),
        ("scheduler", "karras"),
        ("denoise", 0.5),
        ("negative", BLUE, differs, {"cfg": 2.0}),
    ),
    *cases(
        "PonderTextEncode",
        ("clip", STUB, USED),
        ("text", "a blue ball"),
        ("guidance", 2.5, lambda x, _: x[0][0][1]["guidance"] == 2.5),
    ),
    *cases(
        "PonderEmptyLatent",
        ("control_net", STUB, USED),
        ("conditions", WIDE_SET, lambda x, _: x[0]["samples"].shape == (1, 16, 8, 32)),
        ("batch_size", 3, lambda x, _: len(x[0]["samples"]) == 3),
    ),
    *cases(
        "PreprocessCondition",
        ("image", IMAGE),
        ("kind", "grey", lambda x, _: x[0].mean() == pytest.approx(0.5, abs=0.02)),
        ("low", 600, opencv_canny(600, 900), {"high": 900}),
        ("high", 900, opencv_canny(100, 900)),
        ("radius", 2, blurred, {"kind": "blur"}),
        ("cells", 2, lambda x, _: len(x[0][..., 0].unique()) == 4, {"kind": "palette"}),
        ("softness", 3, differs, {"kind": "soft_edge"}),
        ("depth_model", "other", differs, {"kind": "depth"}),
        ("max_side", 16, shape(1, 16, 16, 3)),
    ),
    *cases(
        "ConditionFidelity",
        ("image", OTHER, lambda x, _: x[0] < 0.5),
        ("condition", OTHER_EDGES, lambda x, _: x[0] < 0.5),
        ("kind", "grey", lambda x, _: x[0] == 0, {"kind": "blur", "condition": GREY}),
        perfect("canny", "low", 600, high=700),
        perfect("canny", "high", 900),
        perfect("blur", "radius", 2),
        perfect("palette", "cells", 2),
        perfect("soft_edge", "softness", 3),
        perfect("depth", "depth_model", "other"),
        ("invert", "no", lambda x, usual: x[0] < usual[0] == 1, {"condition": DRAWING}),
        ("generated_size", 32, lambda x, usual: x[0] > usual[0] and x[0] > x[2], {"image": OTHER}),
        ("tolerance", 8, lambda x, usual: x[0] > usual[0], {"image": OTHER}),
    ),
    *cases(
        "TrainScaleWeaverAdapter TrainPonderControlNet",
        ("data", "fewer"),
        ("name", "chosen", lambda x, _: x["named"]),
        ("steps", 2, lambda x, _: x["samples"] == ["sample_000002.png"]),
        ("batch_size", 4),
        ("micro_batch", 3, Refused("does not split")),
        ("learning_rate", 0.01, first_step(0.01)),
        ("save_every", 1, lambda x, _: len(x["samples"]) == 2, {"steps": 2}),
        ("depth_model", "other"),
        ("hours", 1e-6, lambda x, _: x["samples"] == ["sample_000001.png"], {"steps": 3}),
    ),
    *cases(
        "TrainScaleWeaverAdapter",
        ("recipe", "paper"),
        ("start_from", "halved.safetensors"),
        ("kinds", "grey", Like({"kind": "grey"})),
        ("model", OTHER_VAR),
        ("kind", "grey"),
        ("rank", 3, has_rank(3)),
        ("low_memory", True),
    ),
    *cases(
        "TrainPonderControlNet",
        ("clip", STUB, USED),
        ("vae", STUB, USED),
        ("flux", "lost.safetensors", Refused("lost.safetensors")),
        ("kinds", "canny"),
        ("start_from", "demo", lambda x, _: "selector.score.bias" in x["weights"]),
        ("selector_width", 33, Refused("multiple of 32")),
        ("low_memory", True, Refused("float8_e4m3fn"), {"flux": "flux.safetensors"}),
    ),
    *cases("DrawDemoScene", ("scene", 1)),
]


@pytest.fixture(scope="module")
def nodes(comfyui, tmp_path_factory):
    with installed(tmp_path_factory.mktemp("settings")) as found:
        write_data(found.base / "input")
        (found.base / "models/diffusion_models").mkdir()
        save_file({"x": torch.zeros(1)}, found.base / "models/diffusion_models/flux.safetensors")
        yield found


@pytest.fixture(autouse=True)
def flux_loader(comfyui, monkeypatch):
    """The host loads FLUX files only at their real size, so this names the type asked for."""

    def refuse(tensors, model_options):
        raise ValueError(f"Asked for {model_options}.")

    monkeypatch.setattr("comfy.sd.load_diffusion_model_state_dict", refuse)


def result(nodes, node, changes):
    try:
        outputs = nodes.run(node, **USUAL[node] | changes)
        return RESULTS[node](nodes, outputs) if node in RESULTS else outputs
    except ValueError as error:
        return Refusal(error)


@pytest.fixture(scope="module")
def run(nodes):
    results = {}

    def cached(node, changes):
        key = (node, frozenset((name, id(value)) for name, value in changes.items()))
        if key not in results:
            results[key] = result(nodes, node, changes)
        return results[key]

    return cached


def test_every_input_has_a_case(nodes):
    inputs = {f"{node}:{name}" for node in nodes.own for name in nodes.inputs(node)}
    assert inputs == set(map(str, CASES))


@pytest.mark.parametrize("node", USUAL)
def test_the_same_inputs_give_the_same_result(node, nodes, run):
    assert same(result(nodes, node, {}), run(node, {}))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_an_input_has_its_effect(case, run):
    case.check(run)
