"""Every library is declared, and the pack runs with the oldest versions that are allowed."""

import ast
import os
import subprocess
import sys
from importlib import metadata

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from torch.torch_version import TorchVersion

import floors
from ponderweaver import demo
from ponderweaver.conditions.preprocess import fidelity
from ponderweaver.files.images import read_image
from ponderweaver.models.infinity.text import TextEncoder
from ponderweaver.pipelines.runtime import choose_device
from research.infinity import save_text_encoder
from server import COMFYUI, ROOT

# Triton comes with torch, where it comes at all. comfy-kitchen comes with ComfyUI, which pins
# it. The rest are extras.
OPTIONAL = {"triton", "comfy_kitchen", "torchmetrics", "pyiqa", "timm"}

AT_THE_FLOORS = """
import sys
from importlib import metadata
from pathlib import Path
import torch
from ponderweaver.__main__ import main
from ponderweaver.conditions.filters import canny
from ponderweaver import demo
from ponderweaver.models.depth import DepthEstimator
from ponderweaver.files.images import to_pillow
from ponderweaver.models.infinity.text import TextEncoder
from ponderweaver.training.data.demo_scenes import write_scenes
from ponderweaver.demo.scenes import FIRST_UNSEEN, draw_scene

for name, version in (pin.split("==") for pin in sys.argv[1:]):
    assert metadata.version(name).startswith(version), name
scene = draw_scene(FIRST_UNSEEN + 2)
to_pillow(canny(scene.image)[0]).save("edges.png")
depth = DepthEstimator.load(demo.FOLDER / demo.DEPTH)(scene.image)
assert torch.corrcoef(torch.stack([depth.flatten(), scene.depth.flatten()]))[0, 1] > 0.8
for folder in [Path("written"), *demo.FOLDER.glob("*_text_encoder")]:
    assert TextEncoder.load(folder, torch.float32)(["a red ball"], 8)[0].shape[0] == 4
write_scenes(Path("scenes"), range(4))
main("train --model demo --kinds canny --data scenes --out a.safetensors --steps 1 "
     "--batch-size 2".split())
run = ["generate", "--model", "demo", "--prompt", scene.caption, "--control", "canny=edges.png"]
main([*run, "--adapter", "a.safetensors", "--out", "trained.png"])
main([*run, "--out", "demo.png"])
"""


def test_every_imported_library_is_declared_with_a_floor():
    modules = set()
    for path in [*ROOT.glob("*.py"), *ROOT.glob("[!.]*/**/*.py")]:
        if path.relative_to(ROOT).parts[0] not in ("tests", "tools", "build"):
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.Import):
                    modules |= {alias.name.split(".")[0] for alias in node.names}
                elif isinstance(node, ast.ImportFrom) and not node.level:
                    modules.add(node.module.split(".")[0])
    modules -= sys.stdlib_module_names | OPTIONAL | {path.stem for path in COMFYUI.iterdir()}
    declared = {canonicalize_name(x.name) for x in floors.REQUIREMENTS}
    providers = metadata.packages_distributions()
    assert {"torch", "PIL"} <= modules
    for module in modules:
        assert declared & set(map(canonicalize_name, providers.get(module, ()))), module
    assert {x.name for x in floors.REQUIREMENTS if not x.specifier} == {"torch", "torchvision"}


def test_the_floors_allow_each_other():
    found = list(metadata.distributions(path=[str(floors.installed())]))
    versions = {canonicalize_name(x.name): x.version for x in found}
    for needed in (Requirement(line) for x in found for line in x.requires or ()):
        version = versions.get(canonicalize_name(needed.name))
        if version and (not needed.marker or needed.marker.evaluate({"extra": ""})):
            assert version in needed.specifier, needed


def test_the_demo_generates_estimates_depth_and_trains_at_the_floors(tmp_path):
    text = TextEncoder.load(demo.FOLDER / demo.TEXT_ENCODER, torch.float32)
    save_text_encoder(text, tmp_path / "written")
    path = [str(floors.installed()), *filter(None, [os.environ.get("PYTHONPATH")])]
    subprocess.run(
        [sys.executable, "-P", "-c", AT_THE_FLOORS, *floors.PINS],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(path)},
        check=True,
    )
    image, edges = (read_image(tmp_path / name) for name in ("demo.png", "edges.png"))
    assert fidelity("canny", image, edges).scores > 0.8


def test_an_old_torch_is_refused_by_name(monkeypatch):
    for version in ("2.5.0a0+git1", "2.10.0+cu128"):
        monkeypatch.setattr(torch, "__version__", TorchVersion(version))
        assert choose_device("cpu").type == "cpu"
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.4.1+cu121"))
    with pytest.raises(ValueError, match="needs torch 2.5 or later, and this is 2.4.1"):
        choose_device("cpu")
