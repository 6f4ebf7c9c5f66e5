"""The studies on photographs, at the smallest size. Random tiles stand for them."""

import numpy as np
import pytest
import torch
from PIL import Image

from ponderweaver import InfinityPipeline
from research import ablations, recipe_study
from research.__main__ import main
from research.adapter_study import AdapterStudy
from research.gain import share_of_gain


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    for part in ("train", "test"):
        (folder := tmp_path / part).mkdir()
        for index in range(2):
            blocks = Image.fromarray(torch.randint(256, (4, 4, 3), dtype=torch.uint8).numpy())
            blocks.resize((128, 128), Image.Resampling.NEAREST).save(folder / f"{index}.png")
            (folder / f"{index}.txt").write_text("a photo of a tile")
    return lambda command: main(f"photos {command} --photos . --length 0.0001 --images 1".split())


def test_the_miniature_trains_and_is_never_overwritten(run):
    run("miniature --model new/infinity.safetensors")
    pipeline = InfinityPipeline.load("new/infinity.safetensors")
    assert pipeline("a photo of a tile").tensors.shape == (1, 3, 128, 128)
    with pytest.raises(SystemExit, match="exists"):
        run("miniature --model new/infinity.safetensors")


def test_the_recipes_are_compared_and_plotted(run, monkeypatch, capsys):
    sizes = recipe_study.Comparison((1e-2,), 100, runs=2, samples=2)
    monkeypatch.setattr(recipe_study, "COMPARISONS", {"grey": sizes})
    monkeypatch.setattr(recipe_study, "LEVEL_STEPS", (0, 20_000))
    calls, generate = [], AdapterStudy.generate

    def watch(study, kind, adapter, sample=0):
        calls.append((study.truth.sum().item(), adapter and adapter.stem, sample))
        return generate(study, kind, adapter, sample)

    monkeypatch.setattr(AdapterStudy, "generate", watch)
    run("recipes")
    assert "| grey | overnight |" in capsys.readouterr().out
    # The table comes from other images than the curves do, and no recipe repeats a seed.
    assert [call[1:] for call in calls if call[0] != calls[0][0]] == [
        (None, 0),
        (None, 1),
        ("grey paper 0.01 step 1", 0),
        ("grey paper 0.01 step 2", 1),
        ("grey overnight", 0),
        ("grey overnight seed 1", 1),
    ]
    assert Image.open("runs/photos/recipes.png").size == recipe_study.PANEL


def test_the_interval_pairs_the_images_and_covers_the_spread_between_adapters():
    none, gain = np.random.default_rng(0).uniform(1, 2, (2, 1, 50))
    paired = share_of_gain(none, none + gain, none + 0.9 * gain)
    assert paired == pytest.approx((0.9, 0.9, 0.9))
    spread = share_of_gain(none, none + gain, none + [[0.8], [1.0]] * gain)
    assert spread == pytest.approx((0.9, 0.8, 1.0))
    # Half of 100 images gain: a binomial share, whose standard error is 0.05.
    halves = np.arange(100)[None] % 2
    assert share_of_gain(0 * halves, 0 * halves + 1, halves) == pytest.approx(
        (0.5, 0.4, 0.6), abs=0.011
    )


def test_a_variant_trains_on_any_model(run, monkeypatch, capsys):
    name = "spatial addition"
    monkeypatch.setattr(ablations, "ADAPTER_VARIANTS", {name: ablations.ADAPTER_VARIANTS[name]})
    run("ablations")
    assert f"| {name} |" in capsys.readouterr().out
