"""ComfyUI's GPU paths, which --cpu turns off: every example and users' own files, in each mode."""

import functools

import pytest

from executor import HAS_DYNAMIC_VRAM
from gpu_workflows import EXAMPLES, TOLERANCE, difference, run_mode
from ponderweaver.conditions.preprocess import fidelity
from user_images import scene_and_edges, write_drawing, write_photo
from workflows import example_names

DYNAMIC = pytest.param(
    "dynamic", marks=pytest.mark.skipif(not HAS_DYNAMIC_VRAM, reason="an older ComfyUI")
)
MODES = ["resident", "partial", "novram", "fp16", DYNAMIC]
# The modes that a user gets with no flags, on a GPU that is large enough.
DEFAULT_MODES = ["resident", DYNAMIC]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Return a function that gives a mode's results, by workflow."""

    @functools.cache
    def run(mode):
        folder, files = tmp_path_factory.mktemp(mode), ["--chains", "--fast", "auto", "int8"]
        if mode in ("resident", "dynamic"):
            files += ["--photo", write_photo(folder / "photo.jpg")]
            files += ["--drawing", write_drawing(folder / "drawing.jpg")]
        return run_mode(
            mode, folder, "--examples", *files, "--prompt", scene_and_edges()[0].caption
        )

    return run


@pytest.fixture
def loads(results):
    """Return a function that lists the loads of Infinity and of the control net in a mode."""

    def of(mode):
        found = [load for result in results(mode).values() for load in result["loads"]]
        large = [load for load in found if load["model"] in ("Infinity", "ControlNet")]
        assert len({load["model"] for load in large}) == 2
        return large

    return of


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize("mode", MODES)
def test_an_example_gives_the_cpus_images_and_returns_its_memory(results, mode, name):
    result = results(mode)[name]
    assert not result["error"], result["error"]
    # A barely trained adapter steers nothing, so its sample drifts further.
    tolerance = 2 * TOLERANCE if name == "train_scaleweaver" else TOLERANCE
    assert difference(result["images"], results("cpu")[name]["images"]) < tolerance
    assert result["peak_bytes"] > 1 << 20 and result["left_bytes"] == 0


@pytest.mark.parametrize("backbone", ["infinity", "flux"])
@pytest.mark.parametrize(("file", "least"), [("photo", 0.9), ("drawing", 0.75)])
@pytest.mark.parametrize("mode", DEFAULT_MODES)
def test_a_users_file_is_followed_with_default_settings(results, mode, file, least, backbone):
    result = results(mode)[f"{file}_{backbone}"]
    assert not result["error"], result["error"]
    assert fidelity("canny", result["images"]["image"], scene_and_edges()[1]).scores > least


@pytest.mark.parametrize("family", ["flux", "sd"])
@pytest.mark.parametrize("mode", MODES)
def test_sum_equals_a_chain_of_stock_nodes(results, mode, family):
    result = results(mode)[f"chain_{family}"]
    assert not result["error"], result["error"]
    ours, stock, plain = (result["images"][x] for x in ("sum", "stock", "plain"))
    assert (ours - stock).abs().max() < 1.5 / 255 and (ours - plain).abs().max() > 0.1
    assert result["left_bytes"] == 0


@pytest.mark.parametrize("precision", ["auto", "int8"])
@pytest.mark.parametrize("mode", MODES)
def test_sparse_and_8_bit_runs_give_the_cpus_images(results, mode, precision):
    result = results(mode)[f"fast_{precision}"]
    assert not result["error"], result["error"]
    assert difference(result["images"], results("cpu")["fast_auto"]["images"]) < 2 * TOLERANCE
    # comfy-kitchen keeps its Hadamard matrices.
    assert result["left_bytes"] <= (1 << 18 if precision == "int8" else 0)
    assert bool(result["prefetched"]) == (mode == "dynamic")
    loads = {x["model"]: x for x in result["loads"]}
    assert ("torch.int8" in loads["Infinity"]["dtypes"]) == (precision == "int8")
    assert mode != "resident" or loads["ConditionKV"]["loaded"] == 1


def test_resident_models_are_wholly_on_the_gpu_in_bf16(loads):
    assert all(x["loaded"] == 1 and "torch.bfloat16" in x["dtypes"] for x in loads("resident"))


def test_a_small_gpu_holds_only_a_part_of_the_weights(results, loads):
    assert all(x["loaded"] < 0.9 for x in loads("partial"))
    # Whichever of FLUX and the control net comes first takes the room.
    for name in example_names("demo_"):
        assert any(0.1 < x["loaded"] < 0.9 for x in results("partial")[name]["loads"]), name


def test_novram_keeps_the_layers_offloaded(loads):
    assert all(x["loaded"] < 0.1 for x in loads("novram"))


def test_a_gpu_without_bf16_gets_fp16(loads):
    for load in loads("fp16"):
        assert "torch.float16" in load["dtypes"] and "torch.bfloat16" not in load["dtypes"]


@pytest.mark.parametrize("mode", [DYNAMIC])
def test_dynamic_vram_manages_the_models(loads, mode):
    assert {x["patcher"] for x in loads(mode)} == {"ModelPatcherDynamic"}
