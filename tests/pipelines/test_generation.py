"""Generation end to end, on the demo models."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from ponderweaver import demo
from ponderweaver.conditions import filters, measures
from ponderweaver.conditions.sets import NO_CONDITIONS, Condition, ConditionSet
from ponderweaver.demo.scenes import FIRST_UNSEEN, draw_scene
from ponderweaver.files.checkpoints import read_checkpoint
from ponderweaver.models.infinity.schedule import RATIOS
from ponderweaver.models.scaleweaver.adapter import load_adapter
from ponderweaver.models.scaleweaver.stream import ConditionStream
from ponderweaver.pipelines.control import Control
from ponderweaver.pipelines.guidance import per_scale
from ponderweaver.pipelines.infinity import InfinityPipeline
from ponderweaver.pipelines.request import parse_per_scale
from ponderweaver.pipelines.runtime import Runtime
from ponderweaver.pipelines.source import Source
from ponderweaver.pipelines.speed import SPEEDS

SCENE, OTHER = (draw_scene(FIRST_UNSEEN + index) for index in (2, 9))
EDGES = filters.canny(SCENE.image)
LEFT = (torch.arange(128) < 64).float().expand(1, 1, 128, 128)


@pytest.fixture(scope="module")
def control(demo_backbone):
    def make(kind="canny", image=EDGES, **options):
        checkpoint = read_checkpoint(demo.FOLDER / demo.adapter_file(kind))
        return Control(load_adapter(checkpoint, demo_backbone.transformer), image, **options)

    return make


@pytest.fixture(scope="module")
def generate(demo_backbone):
    def run(
        *controls, source=None, given=NO_CONDITIONS, runtime=None, prompt=SCENE.caption, **options
    ):
        pipeline = InfinityPipeline(demo_backbone, controls, source, runtime or Runtime())
        return pipeline(prompt, conditions=given, **options).tensors

    return run


@settings(max_examples=8)
@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from(list(SPEEDS)))
def test_any_size_comes_out_as_asked_at_any_speed(generate, control, width, height, speed):
    image = generate(control(), width=width, height=height, speed=speed, image_guidance=1.5)
    assert image.shape == (1, 3, height, width) and image.isfinite().all()


@pytest.mark.parametrize("ratio", RATIOS)
def test_control_holds_at_every_aspect_ratio(generate, control, demo_backbone, ratio):
    scene = draw_scene(FIRST_UNSEEN + 2, demo_backbone.canvas(demo_backbone.quantiser((ratio, 1))))
    edges = filters.canny(scene.image)
    image = generate(control(image=edges), prompt=scene.caption)
    assert measures.edge_f1(filters.canny(image), edges) > 0.6


def test_an_image_depends_on_its_own_seed_and_hint_alone(generate, control):
    hints = torch.cat([EDGES, filters.canny(OTHER.image)])
    assert torch.equal(
        generate(control(image=hints), seed=7)[1:], generate(control(image=hints[1:]), seed=8)
    )
    assert torch.equal(generate(control(), seed=7, batch=3)[2:], generate(control(), seed=9))
    with pytest.raises(ValueError, match="2 entries for a batch of 3"):
        generate(control(image=hints), batch=3)


def test_the_condition_stream_runs_once_per_hint(generate, control, monkeypatch):
    runs, forward = [], ConditionStream.forward
    monkeypatch.setattr(ConditionStream, "forward", lambda *x: runs.append(1) or forward(*x))
    edges = control()
    generate(edges, batch=2, image_guidance=2)
    generate(replace(edges, strength=0.5), prompt="a blue box", seed=4, image_guidance=2)
    assert len(runs) == 2  # The hint, and black.
    changed = generate(replace(edges, image=EDGES.flip(-1)))
    assert torch.equal(changed, generate(control(image=EDGES.flip(-1))))


@pytest.mark.parametrize(
    "off", [{"strength": 0}, {"end": 0}, {"mask": 0 * LEFT}, {"image": torch.zeros(1, 3, 1, 1)}]
)
def test_a_control_that_cannot_act_changes_nothing(generate, control, off):
    assert torch.equal(generate(control(**off), image_guidance=2), generate())
    depth = control("depth", SCENE.depth)
    assert torch.equal(generate(control(**off), depth), generate(depth))


def test_a_hint_of_one_pixel_is_a_flat_map(generate, control):
    dot = torch.tensor([0.2, 0.4, 0.9]).view(1, 3, 1, 1)
    flat = generate(control("blur", dot.expand(-1, -1, 128, 128)))
    torch.testing.assert_close(generate(control("blur", dot)), flat)


@pytest.mark.parametrize("speed", ["skip fine guidance", "skip fine detail"])
def test_a_preset_keeps_the_image_at_every_aspect_ratio(generate, control, speed):
    for ratio in RATIOS:
        size = {"width": 100, "height": round(100 * ratio)}
        assert (
            15
            < measures.psnr(generate(control(), speed=speed, **size), generate(control(), **size))
            < 99
        )


def test_a_hint_at_another_size_or_aspect_gives_the_same_image(generate, control):
    clean, size = generate(control()), {"width": 128, "height": 128}
    for form in (F.interpolate(EDGES, scale_factor=3.0), F.pad(EDGES, (20, 20), value=1.0)):
        assert torch.equal(generate(control(image=form), **size), clean)


def test_a_condition_set_equals_chained_controls_in_any_order(generate, control):
    chained = generate(control(), control("depth", SCENE.depth))
    given = ConditionSet((Condition("depth", SCENE.depth), Condition("canny", EDGES)))
    assert torch.equal(generate(control(image=None), control("depth", None), given=given), chained)
    with pytest.raises(ValueError, match="no depth adapter"):
        generate(control(image=None), given=given)
    with pytest.raises(ValueError, match="nothing to read"):
        generate(control(image=None))


def test_like_adapters_with_no_image_take_the_sets_maps_in_order(generate, control):
    other = filters.canny(OTHER.image)
    readers = control(image=None, mask=LEFT), control(image=None, mask=1 - LEFT)
    given = ConditionSet((Condition("canny", EDGES), Condition("canny", other)))
    chained = generate(control(mask=LEFT), control(image=other, mask=1 - LEFT))
    assert torch.equal(generate(*readers, given=given), chained)
    with pytest.raises(ValueError, match="add another canny map"):
        generate(*readers, given=ConditionSet(given.conditions[:1]))


def test_an_adapter_at_strength_0_keeps_the_size_and_the_count(generate, control):
    wide = EDGES[..., :84, :].expand(2, -1, -1, -1)
    on, off = (generate(control(image=wide, strength=strength)) for strength in (1, 0))
    assert on.shape == off.shape and on.shape[2] < on.shape[3]
    assert torch.equal(off, generate(batch=2, height=on.shape[2], width=on.shape[3]))


def test_the_base_branch_reads_a_black_condition(generate, control, demo_backbone, monkeypatch):
    """With both guidance scales at 0, equation 3 leaves the base branch alone."""

    def sample(image_guidance, *controls):
        return generate(*controls, text_guidance=0, image_guidance=image_guidance)

    base, conditioned, bare = sample(0, control()), sample(1, control()), sample(0)
    encode = type(demo_backbone).encode
    # A black map would be left out as blank, so the map turns black on its way into the VAE.
    monkeypatch.setattr(type(demo_backbone), "encode", lambda own, x, *y: encode(own, 0 * x, *y))
    assert torch.equal(base, sample(1, control()))
    assert not torch.equal(base, conditioned) and not torch.equal(base, bare)


def test_values_for_five_scales_are_spread_over_a_released_models_thirteen():
    values = per_scale(parse_per_scale("4 4 3 3 2", "guidance"), 13, "guidance")
    assert len(values) == 13 and values[::3] == [4, 4, 3, 3, 2] and 3 < values[4] < 4


def test_conflicting_conditions_each_win_inside_their_mask(generate, control):
    other = filters.canny(OTHER.image)
    found = filters.canny(generate(control(mask=LEFT), control(image=other, mask=1 - LEFT)))
    for half, own, rival in ((LEFT, EDGES, other), (1 - LEFT, other, EDGES)):
        own_score, rival_score = (measures.edge_f1(found * half, x * half) for x in (own, rival))
        assert own_score > 0.6 > 2 * rival_score


def test_a_cache_offloaded_to_the_cpu_gives_the_same_image(generate, control):
    class Cramped(Runtime):
        def room(self, modules):
            return 0

    options = {"image_guidance": [2, 2, 2, 1, 1]}
    torch.testing.assert_close(
        generate(control(), runtime=Cramped(), **options), generate(control(), **options)
    )


@pytest.mark.parametrize("prompt", ["", "   ", "雪の中の狐 🦊", "a red ball " * 100_000])
def test_any_prompt_gives_an_image(generate, prompt):
    assert generate(prompt=prompt).isfinite().all()


def test_nothing_runs_in_float64(generate, control):
    class NoDoubles(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            assert getattr(result, "dtype", None) != torch.float64, function
            return result

    controls = control(), control("depth", SCENE.depth)
    with NoDoubles():
        generate(
            *controls, source=Source(SCENE.image, mask=LEFT, prompt="a ball"), image_guidance=2
        )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"width": 9000}, "width must be"),
        ({"width": 8192, "batch": 200}, "too much for one run"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"text_guidance": []}, "text_guidance has no values"),
    ],
)
def test_a_request_past_the_limits_is_refused(generate, options, cause):
    with pytest.raises(ValueError, match=cause):
        generate(**options)


@pytest.mark.parametrize("text", ["4 3 2.5", "4, 3, 2.5", "[4,3,2.5]", "4;3;2.5\r\n", "4, 3, 2.5,"])
def test_per_scale_values_as_people_type_them(text):
    assert parse_per_scale(text, "guidance") == [4, 3, 2.5]


@pytest.mark.parametrize("text", ["2,5", "4 3 2,5", "four"])
def test_ambiguous_per_scale_values_are_refused(text):
    with pytest.raises(ValueError, match="decimal point"):
        parse_per_scale(text, "guidance")


@pytest.mark.parametrize(("width", "height"), [(1544, 1544), (1600, 1144), (64, 64)])
def test_the_model_draws_at_its_budget_whatever_the_size(
    generate, demo_backbone, monkeypatch, width, height
):
    cells, decode = [], demo_backbone.vae.decode
    monkeypatch.setattr(
        demo_backbone.vae, "decode", lambda x: cells.append(x[0, 0].numel()) or decode(x)
    )
    assert generate(width=width, height=height).shape == (1, 3, height, width)
    assert cells == [16 * 16 if width == height else 18 * 24]


def test_the_run_after_running_out_of_memory_is_right(
    generate, control, demo_backbone, monkeypatch
):
    def exhausted(*_):
        raise torch.cuda.OutOfMemoryError

    edges = control()
    for layer in (edges.adapter.loras[3], demo_backbone.transformer.blocks[4].ffn.fc2):
        with monkeypatch.context() as patch, pytest.raises(torch.cuda.OutOfMemoryError):
            patch.setattr(layer, "forward", exhausted)
            generate(edges)
    assert torch.equal(generate(edges), generate(control()))


def test_an_overflow_is_an_error_and_never_a_black_image(generate, demo_backbone, monkeypatch):
    monkeypatch.setattr(
        demo_backbone.transformer.blocks[1].ffn.fc2, "forward", lambda x: x[..., :192] * torch.inf
    )
    with pytest.raises(FloatingPointError, match="precision bf16 or fp32"):
        generate()


def test_routing_gives_each_token_one_condition_and_summing_gives_it_all(control, demo_backbone):
    def selection(policy, weight=1.0):
        given = ConditionSet(
            (Condition("canny", EDGES, weight), Condition("depth", SCENE.depth)), policy=policy
        )
        model = InfinityPipeline(demo_backbone, (control(image=None), control("depth", None)))
        result = model(SCENE.caption, conditions=given)
        assert result.selection.shape == (5, 3, 32, 32)
        shares = torch.cat([x.flatten(1) for x in result.routing.shares.values()], dim=1)
        return shares.T.unique(dim=0).tolist()

    assert selection("content") == [[0, 1], [1, 0]]
    assert selection("auto", weight=0.5) == [[0.5, 1]]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"start": 0.31, "end": 0.49}, "from 0.31 to 0.49, holds no scale of the model's 5"),
        ({"start": 0.5, "end": 0.5}, "holds no scale"),
        ({"image": F.pad(EDGES, (0, 512))}, "blank once it is cropped"),
        ({"image": EDGES.repeat(1, 1, 1, 4), "mask": F.pad(LEFT, (0, 384))}, "empty mask once"),
    ],
)
def test_a_control_that_is_lost_says_why(generate, control, caplog, options, cause):
    assert torch.equal(generate(control(**options), width=128, height=128), generate())
    assert cause in caplog.text


@pytest.mark.parametrize("strength", [float("nan"), float("inf")])
def test_a_strength_that_is_no_number_is_named(control, strength):
    with pytest.raises(ValueError, match="strength must be a finite number"):
        control(strength=strength)
