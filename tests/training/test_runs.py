"""A user's run: what it learns from, and that no work is lost."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from PIL import Image

from ponderweaver import InfinityPipeline, demo, load_depth_model, train_adapter
from ponderweaver.__main__ import main
from ponderweaver.files.checkpoints import read_checkpoint
from ponderweaver.models.scaleweaver.adapter import adapter_config
from ponderweaver.pipelines.infinity import backbone_files
from ponderweaver.training.data.demo_scenes import write_scenes
from ponderweaver.training.progress import ProgressBars
from ponderweaver.training.scaleweaver.objective import AdapterObjective
from server import ROOT

OUT, RUN = Path("mine.safetensors"), Path("mine.run")
OTHER = demo.FOLDER / demo.adapter_file("blur")


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_scenes(Path("data"), range(3))


def train(kinds="canny", out=OUT, **settings):
    return train_adapter("demo", kinds, "data", out, **{"batch_size": 2} | settings)


def state():
    return torch.load(RUN / "state.pt", weights_only=True)


def at_step(monkeypatch, step, act):
    monkeypatch.setattr(ProgressBars, "progress", lambda _, x, __: x.step == step and act())


def test_another_adapter_under_the_outputs_name_is_never_overwritten(monkeypatch):
    train(steps=1)
    shutil.copy(OTHER, OUT)
    with pytest.raises(ValueError, match="is not this run's"):
        train(steps=2)
    OUT.unlink()
    at_step(monkeypatch, 2, lambda: shutil.copy(OTHER, OUT))
    assert train(steps=3) == RUN / OUT.name and OUT.read_bytes() == OTHER.read_bytes()


def test_a_run_of_the_first_release_keeps_what_had_its_outputs_name(monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released/training", "old"))
    shutil.copy(OTHER, OUT)
    train_adapter("demo", "canny", "data", OUT, steps=3)
    assert (RUN / f"earlier_{OUT.name}").read_bytes() == OTHER.read_bytes()
    assert not adapter_config(read_checkpoint(OUT)).aligned and len(state()["losses"]) == 3


def test_a_cancelled_run_leaves_a_model_of_its_last_step(monkeypatch):
    def cancel():
        raise KeyboardInterrupt

    at_step(monkeypatch, 2, cancel)
    with pytest.raises(KeyboardInterrupt):
        train(steps=50)
    written = read_checkpoint(OUT).tensors["zero.0.weight"]
    assert written.any() and torch.equal(written, state()["weights"]["zero.0.weight"].bfloat16())


def test_a_refused_command_leaves_the_run_as_it_was(capsys):
    train(steps=2)
    before = (RUN / "settings.json").read_text()
    with pytest.raises(ValueError, match="cannot go back"):
        train(steps=1)
    with pytest.raises(ValueError, match="differs in start_from"):
        train(steps=3, start_from=OTHER)
    assert (RUN / "settings.json").read_text() == before
    train()
    assert "continues after step 2" in capsys.readouterr().out


def test_a_rank_that_the_starting_adapter_lacks_is_refused():
    with pytest.raises(ValueError, match="has rank 16"):
        train(steps=1, rank=8, start_from=OTHER)


def test_a_run_continues_under_its_own_settings_and_never_goes_back():
    train(steps=2, recipe="paper", rank=3, seed=5)
    train_adapter("demo", "canny", "data", OUT, steps=3, micro_batch=2)
    saved = json.loads((RUN / "settings.json").read_text())
    assert (saved["name"], saved["rank"], saved["seed"], saved["batch_size"]) == ("paper", 3, 5, 2)
    with pytest.raises(ValueError, match="has done 3 steps, and cannot go back to 2"):
        train(steps=2)
    with pytest.raises(ValueError, match="differs in name"):
        train(steps=4, recipe="overnight")


def test_a_diverged_run_tells_what_is_kept_and_takes_a_lower_rate(monkeypatch):
    forward = AdapterObjective.forward
    for steps, kept in ((1, "Nothing was saved yet"), (2, "state.pt keeps step 1")):
        with monkeypatch.context() as patch, pytest.raises(FloatingPointError, match=kept):
            patch.setattr(AdapterObjective, "forward", lambda *x: forward(*x) * torch.nan)
            train(steps=steps, learning_rate=0.1)
        train(steps=steps, learning_rate=0.001)
    assert state()["optimizer"]["param_groups"][0]["lr"] == 0.001


def test_an_output_inside_the_data_folder_continues(data):
    for steps in (1, 2):
        train(out=data / OUT, steps=steps)
    assert (data / RUN / "sample_000002.png").exists()


def test_replaced_images_of_the_same_size_are_other_data(data):
    for colour in ("red", "blue"):
        Image.new("RGB", (64, 64), colour).save(data / "extra.bmp")
        (data / "extra.txt").write_text("flat")
        if colour == "red":
            train(steps=1)
    with pytest.raises(ValueError, match="differs in data"):
        train(steps=2)


def test_another_packs_accelerator_does_not_matter():
    try:
        Accelerator(mixed_precision="bf16", cpu=True)
        train(steps=1)
        assert AcceleratorState().mixed_precision == "bf16"
    finally:
        AcceleratorState._reset_state()


@pytest.mark.parametrize("name", ["state.pt", "settings.json"])
def test_a_damaged_file_of_the_run_is_named(name):
    train(steps=1)
    (RUN / name).write_bytes((RUN / name).read_bytes()[:200])
    with pytest.raises(ValueError, match=f"{name} is .*damaged"):
        train(steps=2)


def test_each_save_scores_held_out_images_and_writes_the_model(data, monkeypatch):
    write_scenes(data, range(20))
    written = []
    at_step(monkeypatch, 10, lambda: written.append(OUT.exists()))
    train(steps=20, save_every=10)
    scores = state()["scores"]
    assert written == [True] and list(scores) == [10, 20] and scores[20] != scores[10]


def test_one_adapter_learns_a_built_in_kind_and_a_named_one_with_no_captions(data, monkeypatch):
    (data / "depth").rename(data / "normal")
    for caption in data.glob("*.txt"):
        caption.unlink()
    seen, forward = set(), AdapterObjective.forward

    def watch(objective, batch):
        seen.update(x.sum().item() for x in batch.conditions)
        return forward(objective, batch)

    monkeypatch.setattr(AdapterObjective, "forward", watch)
    train("canny, normal", steps=12)
    assert len(seen) == 2 * 3
    pipeline, hint = InfinityPipeline.load("demo"), data / "normal/0.png"
    with pytest.raises(ValueError, match="reads canny, normal. Set kind"):
        pipeline.with_adapter(OUT, hint)
    steered = pipeline.with_adapter(OUT, hint, kind="normal")
    assert not torch.equal(steered("a ball").tensors, pipeline("a ball").tensors)


def test_a_run_starts_from_an_existing_adapter():
    train(steps=1, start_from=OTHER, recipe="overnight", learning_rate=1e-9)
    before, after = (read_checkpoint(x) for x in (OTHER, OUT))
    torch.testing.assert_close(after.tensors, before.tensors)
    assert list(adapter_config(after).kinds) == ["canny"] and not adapter_config(after).aligned


def test_a_plan_tells_what_was_found_and_writes_nothing(capsys):
    main(f"train --model demo --kinds canny,depth --data data --out {OUT} --plan".split())
    *lines, last = capsys.readouterr().out.splitlines()
    assert json.loads(last).items() >= {"images": 3, "supplied_maps": 3}.items()
    assert all(word in "\n".join(lines) for word in ("derived", "supplied", "TFLOP", "GB of disk"))
    assert [x.name for x in Path().iterdir()] == ["data"]


def test_python_takes_the_commands_options(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    files = backbone_files("demo")
    moved = shutil.copy(files.transformer, "renamed.safetensors")
    named = {"vae": files.vae, "text_encoder": files.text_encoder, "budget": files.budget}
    settings = {"steps": 1, "batch_size": 2, "hours": None, "depth_model": load_depth_model("demo")}
    file = train_adapter(moved, ["canny", "depth"], "data", f"~/{OUT}", **named, **settings)
    assert file == tmp_path / "home" / OUT
    assert list(adapter_config(read_checkpoint(file)).kinds) == ["canny", "depth"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lr": 0.1}, "Use learning_rate"),
        ({"steps": 1.5}, "steps must be a whole number"),
        ({"device": "cpu"}, "no setting device"),
    ],
)
def test_a_setting_of_the_wrong_name_or_type_is_refused(settings, message):
    with pytest.raises(TypeError, match=message):
        train(**settings)


def test_a_plan_refuses_and_reports_what_the_run_would(capsys, caplog):
    shutil.copy(OTHER, OUT)
    command = f"train --model demo --kinds canny --data data --out {OUT} --plan --patch-size 4"
    with pytest.raises(SystemExit):
        main(command.split())
    assert "is not this run's" in capsys.readouterr().err and "patch_size is ignored" in caplog.text
