"""Everything that needs a CUDA GPU, in one run with no installation and no network.

It runs parity in bf16, checks the kernels, runs the example workflows, then benchmarks and profiles
at real size. Only the workflows need ComfyUI: at COMFYUI_PATH, or where `make test` puts it. With
no GPU it runs the same steps on the CPU, apart from the kernels and the real-size cases.
"""

import argparse
import importlib.util
import json
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

ROOT = Path(__file__).resolve().parents[2]
CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if CUDA else "cpu")
# Infinity's cases give the RMS error of the authors' own mixed precision. This many times it fails.
GUIDE_FACTOR = 3
# PixelPonder's cases give none, since its control net was run in float32: eight roundings to bf16.
PONDER_BOUND = 8 * 2**-8


def load_pack() -> None:
    """Import the pack and the tests' helpers from this checkout."""
    spec: Any = importlib.util.spec_from_file_location("ponderweaver", ROOT / "__init__.py")
    sys.modules["ponderweaver"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["ponderweaver"])
    sys.path[1:1] = [str(ROOT / "tests/support"), str(ROOT / "tools/host")]


def relative_rms(got: Tensor, expected: Tensor) -> float:
    """Return the RMS error, over the expected values' RMS."""
    return ((got.float() - expected).norm() / expected.norm()).item()


def verdict(name: str, error: float, bound: float) -> bool:
    """Print and return whether an error is within its bound."""
    print(f"{'ok  ' if error <= bound else 'FAIL'} {name}: {error:.4f} (bound {bound:.4f})")
    return error <= bound


def kernels() -> bool:
    """Compare each back end's kernels with their definitions, and time both at real size."""
    from torch.utils.benchmark import Timer

    from kernel_cases import errors, kernel_cases
    from ponderweaver.kernels.fused import BACKENDS

    def milliseconds(form: Any, arguments: Any) -> float:
        return 1e3 * Timer("f(*x)", globals={"f": form, "x": arguments}).timeit(20).median

    results, types = [], (torch.bfloat16, torch.float16, torch.float32)
    real = [(2, 4096, 16, 128)], [(1, 128, 1024, 1024, 32)]
    for backend, is_usable in BACKENDS.items():
        if not (usable := list(filter(is_usable, types))):
            print(f"     {backend} is not usable here")
            continue
        found = errors(backend, DEVICE, usable)
        results += [verdict(f"{backend} {name}", error, 1) for name, error in found.items()]
        with torch.no_grad():
            for name, fused, arguments in kernel_cases(torch.bfloat16, DEVICE, *real):
                if kernel := fused.kernel(backend):
                    results.append(verdict(f"{backend} {name}", fused.error(kernel, arguments), 1))
                    plain, own = (milliseconds(x, arguments) for x in (fused.definition, kernel))
                    print(f"     torch {plain:.3f} ms, {backend} {own:.3f} ms")
    return all(results)


def parity() -> bool:
    """Run the parity cases in bf16."""
    from infinity_cases import InfinityCase
    from instruments import BF16
    from ponder_cases import UNUSED, PonderCase
    from weights import CASES

    results = []
    for name, case in json.loads((CASES / "infinity/cases.json").read_text())["cases"].items():
        guides = {k: x["bf16_rel_rms"] for k, x in case["outputs"].items() if "bf16_rel_rms" in x}
        # An `encode` case's outputs all follow from bits that rounding may flip.
        if guides and case["kind"] != "encode" and (CUDA or name != "e_real_2b"):
            run: Any = InfinityCase(CASES / "infinity", name, DEVICE, BF16)
            outputs = run.outputs()
            for key, guide in guides.items():
                error = relative_rms(outputs[key], run.expected[key])
                results.append(verdict(f"{name} {key}", error, GUIDE_FACTOR * guide))
    for name in json.loads((CASES / "pixelponder/cases.json").read_text())["cases"]:
        run = PonderCase(CASES / "pixelponder", name, DEVICE, BF16)
        wanted = [
            key for key in run.expected.keys() - UNUSED if key.startswith(("res", "feat", "tok"))
        ]
        if wanted and (CUDA or not name.startswith("real")):
            outputs = run.control() if run.needs_host else run.outputs()
            error = max(relative_rms(outputs[key].cpu(), run.expected[key]) for key in wanted)
            results.append(verdict(name, error, PONDER_BOUND))
    return all(results)


def workflows() -> bool:
    """Run the examples through a server with its default flags, and compare with the CPU's."""
    from gpu_workflows import EXAMPLES, SCENES, TOLERANCE, difference, run_mode, short_example
    from ponderweaver.training.data.demo_scenes import write_scenes
    from server import WorkflowError, running

    results = []
    with tempfile.TemporaryDirectory() as base, running(Path(base)) as server:
        expected = run_mode("cpu", Path(base, "cpu"))
        write_scenes(Path(base, "input/scenes"), SCENES)
        infos = server.get("/object_info").json()
        for name in EXAMPLES:
            try:
                outputs = server.run(short_example(infos, name))
            except WorkflowError as error:
                print(f"FAIL {name}: {error}")
                results.append(False)
                continue
            # A GPU's random numbers are its own, so its training cannot be compared.
            if name.startswith("train_"):
                print(f"ok   {name}: ran")
                continue
            images = {node: server.images(x) for node, x in outputs.items() if "images" in x}
            results.append(verdict(name, difference(images, expected[name]["images"]), TOLERANCE))
    return all(results)


def benchmark() -> bool:
    """Run the benchmark, and on a GPU its survey and its 8-bit form too."""
    import bench

    bench.main(["headline", "ponder", "survey"] if CUDA else ["headline", "ponder"])
    if CUDA and importlib.util.find_spec("comfy_kitchen"):
        bench.main(["headline", "--precision", "int8"])
    return True


def profile() -> bool:
    """Print the operations that take the most time, for exact, sparse and an adapter."""
    from ponderweaver.models.precision import Precision, best_type
    from var_rig import Case, Rig

    precision = Precision.named("auto", best_type(DEVICE))
    rig = Rig("2B", "1M" if CUDA else "0.06M", DEVICE, precision, None if CUDA else 2)
    for case in (Case(), Case(speed="sparse"), Case(conditions=1, new_prompt=False)):
        run = rig.ours(case)
        run()
        with torch.profiler.profile() as trace:
            run()
        order = "self_device_time_total" if CUDA else "self_cpu_time_total"
        print(trace.key_averages().table(sort_by=order, row_limit=15, max_name_column_width=50))
    return True


def main() -> None:
    """Run the steps that the command line names, and fail if any does."""
    steps = {step.__name__: step for step in (parity, kernels, workflows, benchmark, profile)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"of {', '.join(steps)}; default: all")
    chosen = parser.parse_args().steps or [name for name in steps if CUDA or name != "kernels"]
    load_pack()
    passed = {}
    for name in chosen:
        print(f"== {name} on {DEVICE}", flush=True)
        try:
            passed[name] = steps[name]()
        except Exception:  # The GPU's time is short: go on to the next step.
            traceback.print_exc()
            passed[name] = False
    print(json.dumps(passed))
    sys.exit(not all(passed.values()))


if __name__ == "__main__":
    main()
