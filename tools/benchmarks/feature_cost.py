"""What a user waits for beside the models: starting, loading, and preparing large inputs."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from editing_cost import Photo
from ponderweaver import ConditionSet, InfinityPipeline, load_condition, preprocess
from ponderweaver.conditions.filters import canny
from ponderweaver.conditions.geometry import resize
from ponderweaver.nodes.host.standalone import use_comfyui
from ponderweaver.pipelines.control import Control
from ponderweaver.pipelines.generation import Generation
from ponderweaver.pipelines.request import Request
from ponderweaver.training.report import print_table
from released_files import write_2b
from server import COMFYUI
from timing import Work

ROUNDS = 3
GENERATE = ("generate", "--model", "demo", "--prompt", "a red ball", "--out", "ball.png")


def _python(folder: Path, *arguments: str) -> Work:
    command = [sys.executable, "-P", *arguments]
    return partial(subprocess.run, command, cwd=folder, check=True, capture_output=True)


def _starts(folder: Path) -> Iterator[tuple[str, Work]]:
    libraries = "from transformers import T5EncoderModel"
    yield "Importing torch and T5, alone", _python(folder, "-c", libraries)
    command = "-m", "ponderweaver", *GENERATE
    yield "Command line: a demo image, from a cold start", _python(folder, *command)
    control = "--control-from", "canny=photo.jpg"
    yield "The same, with edges from a 24 MP JPEG", _python(folder, *command, *control)


def _inputs(model: InfinityPipeline, photo: Photo) -> Iterator[tuple[str, Work]]:
    use_comfyui(COMFYUI)
    from ponderweaver.nodes.preprocess import PreprocessCondition

    file, image = photo.folder / "photo.jpg", photo.tensor.movedim(1, -1)
    yield "API: edges from a 24 MP JPEG", partial(preprocess, file, "canny", pipeline=model)
    for kind in ("canny", "blur", "sketch"):
        node = partial(PreprocessCondition.execute, image, kind, "demo", 0)
        yield f"Preprocess Condition: {kind}, at the full 24 MP", node

    edges = canny(resize(photo.tensor, (832, 1248)))
    controls = [Control(model.with_adapter("canny").controls[0].adapter)]

    def route(maps: ConditionSet) -> None:
        run = Generation(model.backbone, controls, None, None, maps, [Request("a")], model.runtime)
        with mock.patch.object(type(model.backbone), "encode"):
            run.prepare(0, next(run.tiles(0)))

    maps = tuple(load_condition("canny", edges.roll(20 * index, 3)) for index in range(16))
    yield "Routing one map at 1024 px", partial(route, ConditionSet(maps[:1]))
    for policy in ("sum", "content"):
        yield f"Routing 16 maps, `{policy}`", partial(route, ConditionSet(maps, policy=policy))


def _seconds(work: Work) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


@torch.no_grad()
def report() -> None:
    """Print each step's median seconds. The 2B's files are in the system's cache."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        photo = Photo(folder)
        write_2b(folder / "models")
        load = partial(InfinityPipeline.load, folder / "models/infinity/infinity_2b_reg.pth")
        works = dict(_starts(folder))
        for precision in ("fp32", "bf16", "fp8", "int8"):
            works[f"Loading the 2B and its VAE in {precision}"] = partial(load, precision=precision)
        works |= _inputs(load(precision="fp32"), photo)
        rows = [[x, statistics.median(map(_seconds, [work] * ROUNDS))] for x, work in works.items()]
    print_table(["Step", "Seconds"], rows)
