"""Imports point one way, are relative within the pack, and reach ComfyUI only from nodes/."""

import ast
import graphlib
import subprocess
import sys

import pytest

from server import COMFYUI, ROOT

FOLDERS = "demo kernels files conditions models pipelines training nodes commands"
LEVELS = {name: level for level, name in enumerate(FOLDERS.split())}


def imports(path):
    """Yield whether each import is relative, and its first name from the root or from outside."""
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from ((False, alias.name.split(".")[0]) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            yield bool(node.level), (*base, *(node.module or node.names[0].name).split("."))[0]


@pytest.mark.parametrize("folder", LEVELS)
def test_imports_point_one_way(folder):
    host = {path.stem for path in COMFYUI.iterdir()}
    assert {"comfy", "folder_paths"} <= host
    for path in (ROOT / folder).rglob("*.py"):
        for relative, name in imports(path):
            if relative:
                assert LEVELS[name] <= LEVELS[folder], (path, name)
            else:
                assert name != "ponderweaver", path
                assert folder == "nodes" or name not in host, (path, name)


def test_the_command_line_runs_without_comfyui_or_any_extra(tmp_path):
    code = (
        "import sys; sys.modules.update(comfy=None, triton=None, cv2=None);"
        "sys.modules.update(comfy_kitchen=None, torchmetrics=None, timm=None);"
        "from ponderweaver.__main__ import main; main()"
    )
    arguments = ["generate", "--model", "demo", "--prompt", "a red ball", "--out", "ball.png"]
    subprocess.run([sys.executable, "-P", "-c", code, *arguments], cwd=tmp_path, check=True)
    assert (tmp_path / "ball.png").exists()


def test_generating_never_waits_for_torch_compile():
    for folder in LEVELS:
        for path in (ROOT / folder).rglob("*.py"):
            nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
            found = {ast.unparse(x) for x in nodes if getattr(x, "attr", "") == "compile"}
            assert found <= {"re.compile"}, path


def test_no_module_imports_itself_through_others():
    graph = {}
    for path in (path for folder in LEVELS for path in (ROOT / folder).rglob("*.py")):
        graph[path] = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                named = [base, base / "__init__", *(base / alias.name for alias in node.names)]
                graph[path] |= {x.with_suffix(".py") for x in named} - {path}
    assert ROOT / "pipelines/generation.py" in graph[ROOT / "pipelines/infinity.py"]
    graphlib.TopologicalSorter(graph).prepare()


def test_importing_the_package_imports_no_library():
    code = "import sys, ponderweaver; assert not {'torch', 'numpy', 'PIL'} & set(sys.modules)"
    subprocess.run([sys.executable, "-P", "-c", code], check=True)
