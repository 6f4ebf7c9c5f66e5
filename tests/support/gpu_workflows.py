"""Runs workflows in one mode of `executor.MODES`, and writes their images and a report.

With no files named it runs the demo and training examples, for a few steps. Each photo or drawing
goes through Load Image to a controlled image, on Infinity and on FLUX, with default settings.
"""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torchvision.utils import save_image

import simulated_gpu
import stock_nets
from executor import MODES, Executor
from server import ROOT, WorkflowError, environment
from workflows import Graph, as_prompt, example, example_names

EXAMPLES = [*example_names("demo_"), *example_names("train_")]
PROMPT = "a red ball with blue shapes on a white background"
SAMPLING_STEPS = 3
# For `difference`. Rounding flips a few of Infinity's sampled bits.
TOLERANCE = 0.025
SCENES = range(4)
TRAINING = {"steps": 2, "batch_size": 1, "micro_batch": 1, "data": "scenes"}


def short_example(infos, name):
    """Return an example's prompt, cut to a few steps. It trains on the input folder's `scenes`."""
    prompt = as_prompt(example(name), infos)
    for node in prompt.values():
        if node["class_type"].startswith("Train"):
            node["inputs"] |= TRAINING
        elif "steps" in node["inputs"]:
            node["inputs"]["steps"] = SAMPLING_STEPS
    return prompt


def controlled(executor, path, is_photo, backbone, text):
    """Return the prompt that follows a file's edges. Its output node is "image"."""
    graph = Graph(executor.infos)
    edges = graph.LoadImage(image=executor.upload(path))
    if is_photo:
        edges = graph.PreprocessCondition(image=edges, kind="canny")
    if backbone == "flux":
        flux = graph.LoadDemoFlux()
        control = {
            "control_net": graph.LoadPonderControlNet(control_net="demo"),
            "conditions": graph.MultiConditionPatchAdapter(image=edges),
        }
        positive = graph.PonderTextEncode(clip=flux.out(1), text=text)
        latent = graph.PonderEmptyLatent(**control)
        sampled = graph.PonderSampler(model=flux, positive=positive, latent_image=latent, **control)
        image = graph.VAEDecode(samples=sampled, vae=flux.out(2))
    else:
        model, adapter = graph.LoadVARBackbone(transformer="demo"), ("sketch", "canny")[is_photo]
        model = graph.ApplyReferenceAttention(model=model, adapter=f"demo {adapter}", image=edges)
        image = graph.ScaleWeaverSampler(model=model, prompt=text)
    graph.prompt["image"] = graph.prompt.pop(graph.keep(image))
    return graph.prompt


def fast(executor, precision):
    """Return a sparse run with edge control inside a mask. Its output node is "image"."""
    graph = Graph(executor.infos)
    edges = graph.PreprocessCondition(image=graph.DrawDemoScene(), kind="canny")
    model = graph.LoadVARBackbone(transformer="demo", precision=precision)
    mask = graph.ImageToMask(image=edges, channel="red")
    model = graph.ApplyReferenceAttention(
        model=model, adapter="demo canny", image=edges, mask=graph.GrowMask(mask=mask, expand=12)
    )
    image = graph.ScaleWeaverSampler(model=model, prompt=PROMPT, speed="sparse", batch=2)
    graph.prompt["image"] = graph.prompt.pop(graph.keep(image))
    return graph.prompt


def record_loads(management):
    """Return a list that gets an entry for each model that ComfyUI loads."""
    loads, load = [], management.load_models_gpu

    @functools.wraps(load)
    def recording(patchers, *args, **kwargs):
        load(patchers, *args, **kwargs)
        loads.extend(
            {
                "model": type(x.model).__name__,
                "patcher": type(x).__name__,
                "loaded": x.loaded_size() / x.model_size(),
                "dtypes": sorted({str(weight.dtype) for weight in x.model.parameters()}),
            }
            for x in patchers
        )

    management.load_models_gpu = recording
    return loads


def run_all(executor, prompts, folder):
    loads, results = record_loads(executor.management), {}
    for name, prompt in prompts.items():
        started, images, error = time.monotonic(), {}, None
        try:
            images = executor.run(prompt)
        except WorkflowError as failure:
            error = "".join([*failure.args[0]["traceback"], failure.args[0]["exception_message"]])
        executor.free()
        memory = simulated_gpu.state
        prefetched, executor.prefetched = executor.prefetched, 0
        summary = {
            "error": error,
            "prefetched": prefetched,
            "peak_bytes": memory.peak,
            "left_bytes": memory.used,
        }
        print(name, f"{time.monotonic() - started:.1f} s", json.dumps(summary), flush=True)
        results[name] = summary | {"images": images, "loads": loads.copy()}
        for node, batch in images.items():
            save_image(batch, folder / f"{name}_{node}.png")
        memory.peak = memory.used
        loads.clear()
    return results


def run_mode(mode, folder, *arguments):
    """Run this script in a process of its own, and return its results by workflow."""
    command = [sys.executable, __file__, mode, folder, *arguments]
    host_tools = {"PYTHONPATH": str(ROOT / "tools/host")}
    subprocess.run(command, env=environment() | host_tools, check=True)
    return torch.load(folder / "results.pt")


def difference(images, expected):
    """Return the largest mean absolute difference between two runs' images, node by node."""
    assert images.keys() == expected.keys()
    return max((x - expected[node]).abs().mean().item() for node, x in images.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=MODES)
    parser.add_argument("folder", type=Path, help="for the images and results.pt")
    parser.add_argument("--examples", nargs="*", choices=EXAMPLES, help="with no names, all")
    parser.add_argument("--photo", type=Path, action="append", default=[])
    parser.add_argument("--drawing", type=Path, action="append", default=[])
    parser.add_argument("--chains", action="store_true", help="also `sum` and the stock chain")
    parser.add_argument("--fast", nargs="*", default=[], help="also `sparse`, in these precisions")
    parser.add_argument("--prompt", default=PROMPT, help="for photos and drawings")
    options = parser.parse_args()
    files = dict.fromkeys(options.photo, True) | dict.fromkeys(options.drawing, False)
    names = (
        []
        if (files or options.chains or options.fast) and options.examples is None
        else options.examples or EXAMPLES
    )
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as base:
        executor = Executor(MODES[options.mode], Path(base))
        executor.pack("training.data.demo_scenes").write_scenes(Path(base, "input/scenes"), SCENES)
        prompts = {name: short_example(executor.infos, name) for name in names} | {
            f"{path.stem}_{backbone}": controlled(executor, path, photo, backbone, options.prompt)
            for path, photo in files.items()
            for backbone in ("infinity", "flux")
        }
        if options.chains:
            prompts |= stock_nets.chain_prompts(executor)
        # These come last, since comfy-kitchen keeps some tensors after an int8 run.
        prompts |= {f"fast_{precision}": fast(executor, precision) for precision in options.fast}
        torch.save(run_all(executor, prompts, options.folder), options.folder / "results.pt")


if __name__ == "__main__":
    main()
