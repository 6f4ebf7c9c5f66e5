"""The Python API, as its page shows it."""

import runpy

import numpy as np
import pytest
import torch
from PIL import Image

import ponderweaver
from manual import api_examples
from ponderweaver import InfinityPipeline, preprocess
from ponderweaver.conditions.filters import canny
from ponderweaver.conditions.geometry import resize
from ponderweaver.conditions.preprocess import fidelity
from ponderweaver.demo.scenes import FIRST_UNSEEN, draw_scene
from ponderweaver.files.images import read_image, to_pillow

SCENE = draw_scene(FIRST_UNSEEN + 2)


def test_the_pages_examples_run_and_use_every_public_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text(code := api_examples(tmp_path))
    names = runpy.run_path("page.py")
    assert all(name in code for name in ponderweaver.__all__)
    assert Image.open("ball.png").size == (128, 128) and (tmp_path / "mine.safetensors").is_file()
    edges = preprocess(SCENE.image, "canny")
    for name in ("controlled", "combined"):
        assert fidelity("canny", read_image(names[name]), edges).scores > 0.8
    plain, styled = names["pipeline"]("a blue box").tensors, read_image(names["styled"])
    assert styled.mean() < plain.mean() - 0.15
    assert names["inpainted"].size == (512, 512)


def test_files_pillow_images_and_tensors_give_the_same_result(demo_backbone, tmp_path):
    edges, pipeline = preprocess(SCENE.image, "canny"), InfinityPipeline(demo_backbone)
    (pillow := to_pillow(edges[0])).save(file := tmp_path / "edges.png")
    forms = (edges, edges[0], edges[0, 0], (255 * edges).byte(), pillow, [pillow], file, str(file))
    first, *others = (pipeline.with_adapter("canny", x)("a red cone").tensors for x in forms)
    assert all(torch.equal(first, other) for other in others)
    assert len(pipeline.with_adapter("canny", [pillow, file])("a red cone").images) == 2
    assert not pipeline.controls


def test_a_misspelt_name_is_refused(demo_backbone):
    with pytest.raises(ValueError, match="canny has no setting radius"):
        preprocess(SCENE.image, "canny", radius=2)
    with pytest.raises(TypeError, match="sed"):
        InfinityPipeline(demo_backbone)("a ball", sed=1)
    with pytest.raises(AttributeError, match="Pipeline"):
        _ = ponderweaver.Pipeline


def test_a_large_photographs_map_is_made_at_the_models_size(demo_backbone):
    pipeline, large = InfinityPipeline(demo_backbone), resize(SCENE.image, (2400, 2400))
    made = preprocess(large, "canny", pipeline=pipeline)
    given, remade = (
        x("a red cone").tensors
        for x in (
            pipeline.with_adapter("canny", made),
            pipeline.with_adapter("canny", large, preprocess=True),
        )
    )
    assert made.any() and torch.equal(given, remade)
    reduced = preprocess(large, "canny", low=20, high=40)
    assert reduced.any() and torch.equal(reduced, canny(resize(large, (1024, 1024)), 20, 40))
    assert preprocess(SCENE.image, "hed").shape == SCENE.image.shape


def test_a_list_of_prompts_gives_each_its_own_images(demo_backbone):
    pipeline = InfinityPipeline(demo_backbone)
    both = pipeline(["a red ball", "a blue box"], negative=["", "red"], batch=2, seed=5).tensors
    assert len(both) == 4 and torch.equal(both[1:2], pipeline("a red ball", seed=6).tensors)
    assert torch.equal(both[2:3], pipeline("a blue box", negative="red", seed=7).tensors)
    with pytest.raises(ValueError, match="one for each"):
        pipeline(["a", "b"], negative=["c"])


def test_no_seed_is_a_random_one_and_other_nones_are_defaults():
    pipeline = InfinityPipeline.load("demo", device=None, precision=torch.float32, budget=None)
    first, second = (pipeline("a ball", seed=None).tensors for _ in range(2))
    torch.manual_seed(3)
    third = pipeline("a ball", seed=None).tensors
    torch.manual_seed(3)
    assert not torch.equal(first, second) and torch.equal(
        pipeline("a ball", seed=None).tensors, third
    )
    nones = dict.fromkeys(["negative", "width", "height", "conditions", "temperature"])
    numbers = {"seed": np.int64(1), "batch": 1.0, "text_guidance": torch.tensor(3)}
    assert torch.equal(pipeline("a", **nones, **numbers).tensors, pipeline("a", seed=1).tensors)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x(None), "prompt must be a string"),
        (lambda x: x("a", seed="1"), "seed must be a whole number"),
        (lambda x: x("a", width=100.5), "width must be a whole number"),
        (lambda x: x("a", top_p=[0.9]), "top_p must be a number"),
        (lambda x: x("a", temperature="1 2"), "temperature must be a number or a list"),
        (lambda x: x("a", guidance_scale=3), "Use text_guidance"),
        (lambda x: x("a", generator=torch.Generator()), "Use seed"),
        (lambda x: x("a", conditions=[SCENE.image]), "must be a ConditionSet"),
        (lambda x: x.with_source(None), "image must be a path"),
        (lambda x: x.with_source(SCENE.image, mask=1), "mask must be a path"),
        (lambda x: x.with_source(SCENE.image, prompt=["a"]), "prompt must be a string"),
        (lambda x: x.with_source(SCENE.image, grow=2.5), "grow must be a whole number"),
        (lambda x: x.with_style(SCENE.image, keep_layout="no"), "must be True or False"),
        (lambda x: x.with_adapter(SCENE.image), "must be a kind or a path"),
        (lambda x: x.with_adapter("canny", strength="1"), "strength must be a number"),
        (lambda x: x.load(None), "must be 'demo' or a path"),
        (lambda x: x.load("demo", torch_dtype=torch.float16), "Use precision"),
        (lambda _: preprocess(SCENE.image, "depth", "demo"), "load_depth_model"),
    ],
)
def test_an_argument_of_the_wrong_type_is_refused_by_name(demo_backbone, call, message):
    with pytest.raises(TypeError, match=message):
        call(InfinityPipeline(demo_backbone))


def test_a_missing_image_and_a_list_of_kinds_are_named(demo_backbone):
    pipeline = InfinityPipeline(demo_backbone)
    with pytest.raises(FileNotFoundError, match="lost.png"):
        pipeline.with_source("lost.png")
    with pytest.raises(ValueError, match="names several kinds"):
        InfinityPipeline.load("demo").with_adapter("demo canny")
