"""The cost of a small edit on a 24 MP image, beside one plain image from the 2B at 1024 px."""

import itertools
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bench import VAE_CUT, Bench
from instruments import BF16, META, on_meta
from ponderweaver.nodes.host.standalone import use_comfyui
from ponderweaver.pipelines.generation import Generation
from ponderweaver.pipelines.infinity import InfinityPipeline
from ponderweaver.pipelines.runtime import Runtime
from ponderweaver.training.report import print_table
from projection import RTX_4090, ProjectedRuntime, project
from server import COMFYUI
from timing import Meter, Work
from var_rig import Case, Rig

PHOTO, MASK_SIDE, ROUNDS = (4000, 6000), 160, 7
# Returns the arguments of `with_source`, or None for a plain image.
Inputs = Callable[[], dict[str, Any] | None]


class Photo:
    """A 24 MP image in each form. Every mask is at a new place, so that no cache can serve it."""

    def __init__(self, folder: Path) -> None:
        noise = np.random.default_rng(0).integers(256, size=(400, 600, 3), dtype=np.uint8)
        self.image = Image.fromarray(noise).resize(PHOTO[::-1])
        self.tensor = torch.from_numpy(np.array(self.image))[None].movedim(-1, 1) / 255
        self.folder, self.corners = folder, itertools.count(500, 10)
        self.image.save(folder / "photo.jpg", quality=92)

    def pillow(self) -> dict[str, Any]:
        """Return Pillow images."""
        mask, corner = Image.new("L", self.image.size), next(self.corners)
        mask.paste(255, (corner, corner, corner + MASK_SIDE, corner + MASK_SIDE))
        return {"image": self.image, "mask": mask}

    def tensors(self, **settings: float) -> dict[str, Any]:
        """Return float32 tensors, laid out as ComfyUI's."""
        mask = torch.from_numpy(np.array(self.pillow()["mask"]))[None] / 255
        return {"image": self.tensor, "mask": mask, **settings}

    def files(self) -> dict[str, Any]:
        """Return a JPEG file, and a PNG mask."""
        self.pillow()["mask"].save(self.folder / "mask.png")
        return {"image": self.folder / "photo.jpg", "mask": self.folder / "mask.png"}


def generate(model: InfinityPipeline, given: dict[str, Any] | None, prompt: str) -> Any:
    """Return the images of a call of the API: tensors for tensors, and else Pillow's."""
    output = (model.with_source(**given) if given else model)(prompt)
    return output.tensors if given and torch.is_tensor(given["image"]) else output.images


def through_nodes(model: InfinityPipeline, given: dict[str, Any] | None, prompt: str) -> Any:
    """Return the sampler node's outputs, with its previews made."""
    from ponderweaver.nodes.editing import ApplySourceImage
    from ponderweaver.nodes.host.runtime import ComfyRuntime
    from ponderweaver.nodes.var_sampler import ScaleWeaverSampler

    if given:
        inputs = given | {"image": given["image"].movedim(1, -1)}
        model = ApplySourceImage.execute(model, source_prompt="", **inputs)[0]
    with mock.patch.object(ComfyRuntime, "load"):
        return ScaleWeaverSampler.execute(model, 1, prompt=prompt)


def _resident_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0


def host_cost(rig: Rig, run: Callable[..., Any], inputs: Inputs) -> tuple[float, int]:
    """Return the CPU's least seconds and added peak bytes, when the models answer at once."""
    backbone, seconds, peaks = rig.backbone, [], []
    canvas = torch.rand(1, 3, 1024, 1024).contiguous(memory_format=torch.channels_last)
    latent = torch.rand(1, backbone.vae.config.channels, *backbone.quantiser((1, 1)).grid())
    colours = torch.rand(latent.shape[1] + 1, 3)

    def latents(generation: Generation, *_: Any) -> Iterator[Tensor]:
        return itertools.repeat(latent, generation.scales)

    with (
        mock.patch.multiple(Generation, latents=latents, texts=mock.Mock()),
        mock.patch.multiple(backbone.vae, encode=lambda _: latent, decode=lambda _: canvas),
        mock.patch.object(Runtime, "load"),
        mock.patch.object(type(backbone), "preview_colours", return_value=colours),
    ):
        for _ in range(ROUNDS):
            given = inputs()
            Path("/proc/self/clear_refs").write_text("5")
            before, start = _resident_bytes("VmRSS"), time.process_time()
            run(InfinityPipeline(backbone), given, "a red ball")
            seconds.append(time.process_time() - start)
            peaks.append(_resident_bytes("VmHWM") - before)
    return min(seconds), max(peaks)


def gpu_cost(rig: Rig, inputs: Inputs) -> tuple[float, float]:
    """Return a warm run's TFLOP, and the seconds projected for an RTX 4090."""
    model = InfinityPipeline(rig.backbone, runtime=ProjectedRuntime(RTX_4090))
    with on_meta():
        model.runtime.load([rig.backbone.vae, rig.backbone.text, rig.backbone.transformer], 0)
    given = inputs()
    run = project(lambda: generate(model, given, rig.prompt(Case())))
    return run.counts.flops / 1e12, run.seconds(RTX_4090)


def projected(photo: Photo) -> None:
    """Print the GPU's projected time plus the CPU's measured time, with nothing overlapping."""
    use_comfyui(COMFYUI)
    rig, touch_up = Rig("2B", "1M", META, BF16), partial(photo.tensors, mask_strength=0.3)
    plain, edit = gpu_cost(rig, lambda: None), gpu_cost(rig, photo.tensors)
    cases: dict[str, tuple[Callable[..., Any], Inputs, tuple[float, float]]] = {
        "plain, API": (generate, lambda: None, plain),
        "edit, API, tensors": (generate, photo.tensors, edit),
        "edit, API, Pillow": (generate, photo.pillow, edit),
        "edit, API, files": (generate, photo.files, edit),
        "plain, nodes": (through_nodes, lambda: None, plain),
        "edit, nodes": (through_nodes, photo.tensors, edit),
        "touch-up, nodes": (through_nodes, touch_up, gpu_cost(rig, touch_up)),
    }
    rows, baseline = [], 0.0
    for name, (run, inputs, (flops, gpu)) in cases.items():
        cpu, peak = host_cost(rig, run, inputs)
        baseline = gpu + cpu if name.startswith("plain") else baseline
        rows.append([name, flops, gpu, cpu, (gpu + cpu) / baseline, peak >> 20])
    print_table(["Case", "TFLOP", "Projected 4090, s", "CPU, s", "Ratio", "Added RAM, MiB"], rows)


def on_cpu(photo: Photo) -> None:
    """Print the whole of both runs on this CPU, cut and scaled as in the benchmark."""
    bench = Bench(torch.device("cpu"), "fp32", "1M", 3)
    bench.meter = Meter(time.process_time)
    rig = bench.rig(Case(), "1M", 1, VAE_CUT)

    def work(inputs: Inputs) -> Work:
        return lambda: generate(InfinityPipeline(rig.backbone), inputs(), rig.prompt(Case()))

    bench.compare("Processor time", {"plain": work(lambda: None), "edit": work(photo.pillow)})


def report() -> None:
    """Print both tables."""
    with tempfile.TemporaryDirectory() as folder:
        photo = Photo(Path(folder))
        projected(photo)
        on_cpu(photo)
