"""Every option of every command has an effect.

A row is (option, changed value, effect, other options that it needs). The last two are optional.
A value of True is a switch, None leaves the option out, and `../` is the folder of test files.
"""

import argparse
import contextlib
import csv
import io
import re
import shutil
import sys
import tempfile
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file

from ponderweaver.__main__ import main
from server import COMFYUI, ROOT
from settings import (
    DEMO,
    Like,
    Refusal,
    Refused,
    cases,
    differs,
    first_step,
    has_rank,
    same,
    write_data,
    write_models,
)

MAPS = ROOT / "tests/released/maps"
DOUBLED = "../models/infinity/doubled_logits.safetensors"
HALVED = "../models/scaleweaver/halved.safetensors"
HALVED_NET = "../models/pixelponder/halved.safetensors"
STEERED = {"--control": f"canny={MAPS / 'canny.png'}"}
OTHER_DEPTH = "../models/depth_anything/other"
DEPTH_OF_IMAGE = {"--control-from": "depth=../scenes/0.png", "--depth-model": "demo"}
SOURCE = {"--source": "../scenes/0.png"}
MASKED, STYLED = SOURCE | {"--mask": "../left.png"}, {"--style": "../scenes/0.png"}
ON_FLUX = {"--method": "pixelponder", "--comfyui": COMFYUI}
FEW_STEPS = ON_FLUX | {"--steps": 2}
DATA = {"--model": "demo", "--data": "../scenes", "--kinds": "depth", "--depth-model": "demo"}

# The options that each command's cases start from.
USUAL = {
    "generate": {"--model": "demo", "--prompt": "a red ball", "--out": "out.png"},
    "train": DATA | {"--out": "out.safetensors", "--steps": 1, "--batch-size": 2},
    "evaluate": DATA | {"--out": "out", "--kinds": "canny", "--limit": 1},
    "verify": {"--model": "demo", "--out": "out.png"},
}


def wrote(pattern, count=1):
    return lambda x, _: sum(bool(re.search(pattern, name)) for name in x["files"]) == count


def printed(text):
    return lambda x, _: text in x["printed"]


def size(height, width):
    return lambda x, _: x["files"]["out.png"].shape[:2] == (height, width)


def score(x):
    return float(x["files"]["out/scores.csv"][0]["canny F1"])


def other_image(x, usual):
    return not same(*(y["files"]["out/generated/00000.png"] for y in (x, usual)))


def keeps_the_right_half(x, _):
    return same(
        x["files"]["out.png"][:, 64:], read(ROOT / "tests/released/training/data/0.png")[:, 64:]
    )


CASES = [
    *cases(
        "generate train evaluate verify",
        ("--vae", "../models/infinity/other_vae.safetensors"),
        ("--text-encoder", "../models/text_encoders/other"),
        (
            "--download",
            True,
            Refused("Could not download|download failed"),
            {"--model": "../alone/x.safetensors"},
        ),
    ),
    *cases("generate train verify", ("--model", DOUBLED)),
    *cases("evaluate", ("--model", DOUBLED, differs, {"--adapter": HALVED})),
    *cases("generate", ("--budget", "0.06M", size(256, 256))),
    *cases("train evaluate", ("--budget", "0.06M")),
    *cases(
        "generate",
        ("--prompt", "a blue box"),
        ("--out", "other.jpg", wrote("other.jpg")),
        (
            "--negative",
            "a box",
            Like({"--prompt": "a box", "--text-guidance": 1}),
            {"--text-guidance": 0},
        ),
        ("--seed", 1),
        ("--control", STEERED["--control"]),
        ("--control-from", "canny=../scenes/0.png"),
        ("--invert", "no", differs, {"--control": "canny=../drawing.png"}),
        ("--depth-model", OTHER_DEPTH, differs, DEPTH_OF_IMAGE),
        ("--adapter", HALVED, differs, STEERED),
        ("--control-strength", 0.5, Like({"--adapter": HALVED}), STEERED),
        ("--source", "../scenes/0.png"),
        ("--mask", "../left.png", keeps_the_right_half, SOURCE),
        ("--strength", 1, Like({"--source": None}), SOURCE),
        ("--source-prompt", "a box", differs, SOURCE | {"--strength": 0.8}),
        ("--mask-strength", 0, Like({"--mask": None, "--strength": 0}), MASKED),
        ("--prompt-strength", 1, differs, SOURCE | {"--source-prompt": "a box"}),
        ("--grow", 10, differs, MASKED),
        ("--feather", 0, differs, MASKED),
        ("--context", 4, differs, MASKED),
        ("--style", STYLED["--style"]),
        ("--style-strength", 0, Like({"--style": None}), STYLED),
        ("--free-layout", True, differs, STYLED),
        ("--width", 96, size(64, 96), {"--height": 64}),
        ("--height", 96, size(96, 64), {"--width": 64}),
        ("--batch", 2, wrote("out_[01].png", 2)),
        ("--text-guidance", 1),
        ("--image-guidance", 2, differs, STEERED),
        ("--temperature", 1, Like({"--model": "demo"}), {"--model": DOUBLED}),
        ("--top-p", 0.5, Like({"--top-p": 0.5, "--temperature": 2, "--seed": 1})),
        ("--speed", "skip fine guidance", Like({"--text-guidance": "3 3 3 3 1"})),
        ("--precision", "fp8"),
        ("--device", "nowhere", Refused("nowhere")),
    ),
    *cases(
        "train evaluate",
        ("--method", "pixelponder", Refused("--comfyui")),
        ("--comfyui", "../scenes", Refused("not a ComfyUI"), {"--method": "pixelponder"}),
        ("--data", "../fewer"),
        ("--kinds", "grey"),
        ("--depth-model", OTHER_DEPTH, differs, {"--kinds": "depth"}),
        ("--low-memory", True),
    ),
    *cases(
        "train",
        ("--out", "other.safetensors", wrote("other.safetensors")),
        ("--cache", "elsewhere", lambda x, _: "elsewhere" in x["folders"]),
        ("--steps", 2, wrote("sample_000002")),
        ("--batch-size", 4),
        ("--learning-rate", 0.01, first_step(0.01)),
        ("--micro-batch", 1),
        ("--plan", True, lambda x, _: not x["files"] and '"images": 2' in x["printed"]),
        ("--hours", 1e-6, wrote("sample_000001"), {"--steps": 3}),
        ("--from", HALVED),
        ("--recipe", "paper", printed("Recipe: paper")),
        ("--blocks", 1, lambda x, _: "zero.1.weight" not in x["weights"]),
        ("--patch-size", 8, differs, ON_FLUX | {"--kinds": "depth,canny", "--steps": 2}),
        ("--no-zero-init", True, lambda x, _: "outputs.0.weight" not in x["weights"], ON_FLUX),
        ("--seed", 1),
        ("--save-every", 1, wrote("sample_", 2), {"--steps": 2}),
        ("--rank", 3, has_rank(3)),
        (
            "--selector-width",
            33,
            Refused("multiple of 32"),
            ON_FLUX | {"--data": "../prompt.txt", "--depth-model": None},
        ),
    ),
    *cases(
        "evaluate",
        ("--out", "other", wrote("other/table.md")),
        ("--adapter", HALVED),
        ("--control-net", HALVED_NET, differs, ON_FLUX),
        ("--no-control", True, lambda x, usual: score(x) < score(usual) / 2),
        ("--policy", "first", differs, {"--kinds": "canny,depth"}),
        ("--seed", 1, other_image),
        ("--negative", "a box", other_image),
        ("--text-guidance", "9 9 1 1 1", other_image),
        ("--image-guidance", 2, other_image),
        ("--temperature", 2, other_image),
        ("--top-p", 0, other_image),
        ("--speed", "skip fine detail", other_image),
        ("--control-strength", 0, lambda x, usual: score(x) < score(usual) / 2),
        ("--steps", 2, other_image, ON_FLUX),
        ("--control-strength", 0, lambda x, usual: score(x) < score(usual) / 2, FEW_STEPS),
        ("--limit", 2, wrote("generated/", 2)),
        ("--tolerance", 0, lambda x, usual: score(x) < score(usual)),
        ("--quality", True, printed("FID")),
    ),
    *cases(
        "verify",
        ("--budget", "0.06M", printed("generated 256 px")),
        ("--control-net", HALVED_NET, printed("one pass ran")),
        ("--precision", "fp8", printed("float8")),
        ("--speed", True, printed("| int8 | sparse |")),
        ("--out", "sheet.png", wrote("sheet.png")),
    ),
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("settings")
    write_models(folder / "models")
    write_data(folder)
    shutil.copytree(DEMO, folder / "demo")
    (folder / "alone").mkdir()
    shutil.copy(DEMO / "infinity.safetensors", folder / "alone/x.safetensors")
    shutil.copy(DEMO / "infinity_vae.safetensors", folder / "alone")
    ImageOps.invert(Image.open(MAPS / "canny.png").convert("RGB")).save(folder / "drawing.png")
    (folder / "prompt.txt").write_text("a red ball")
    Image.fromarray(np.indices((128, 128))[1] < 32).save(folder / "left.png")
    return folder


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """No download can start, and a constant stands for the quality models, which are downloads."""

    def refuse(*_, **__):
        raise OSError("There is no network.")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("socket.getaddrinfo", refuse)
    judges = types.SimpleNamespace(create_metric=lambda _: lambda *_, **__: torch.tensor(1.0))
    monkeypatch.setitem(sys.modules, "pyiqa", judges)


def read(file):
    if file.suffix in (".png", ".jpg"):
        return torch.from_numpy(np.array(Image.open(file).convert("RGB")))
    if file.suffix == ".csv":
        return list(csv.DictReader(file.read_text().splitlines()))
    return load_file(file) if file.suffix == ".safetensors" else None


def result(files, command, changes):
    """Run a command in a new folder. Return what it printed and wrote, without times or caches."""
    arguments, folder, shown = [command], Path(tempfile.mkdtemp(dir=files)), io.StringIO()
    for name, value in (USUAL[command] | changes).items():
        if value is not None:
            arguments += [name] * name.startswith("-") + [str(value)] * (value is not True)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(sys, "stdout", shown)
        patch.setattr(sys, "stderr", io.StringIO())
        try:
            main(arguments)
        except SystemExit:
            return Refusal(shown.getvalue() + sys.stderr.getvalue())
    names = (x.relative_to(folder) for x in folder.rglob("*.*") if x.is_file())
    written = {x.as_posix(): read(folder / x) for x in names if "cache" not in x.parts}
    # `verify` names its files, which would differ even if it went on to load other ones.
    text = re.sub(r"[\d.]+ s,|finishes .*|right shape: .*", "", shown.getvalue())
    folders = sorted(x.name for x in folder.iterdir() if x.is_dir())
    weights = written.get("out.safetensors")
    return {"printed": text, "files": written, "folders": folders, "weights": weights}


@pytest.fixture(scope="module")
def run(files):
    results = {}

    def cached(command, changes):
        key = (command, frozenset((USUAL[command] | changes).items()))
        if key not in results:
            results[key] = result(files, command, changes)
        return results[key]

    return cached


def test_every_option_has_a_case(monkeypatch):
    options = set()

    def collect(parser, *_):
        for command, own in parser._actions[-1].choices.items():
            options.update(
                f"{command}:{(x.option_strings or [x.dest])[-1]}" for x in own._actions[1:]
            )
        sys.exit()

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", collect)
    with contextlib.suppress(SystemExit):
        main([])
    assert options == set(map(str, CASES))


@pytest.mark.parametrize("command", USUAL)
def test_the_same_options_give_the_same_result(command, files, run):
    assert same(result(files, command, {}), run(command, {}))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_an_option_has_its_effect(case, run):
    case.check(run)
