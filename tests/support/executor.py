"""ComfyUI's executor in this process, with no server: on the simulated GPU or the CPU.

ComfyUI reads its flags and its device once, so a process can have one `Executor`.
"""

import asyncio
import contextlib
import gc
import importlib
import json
import shutil
import sys
import types
import uuid
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
from PIL import Image

import simulated_gpu
from server import COMFYUI, ROOT, WorkflowError

STOCK_NODES = ("nodes_mask", "nodes_flux", "nodes_sd3", "nodes_model_advanced")
HAS_DYNAMIC_VRAM = (COMFYUI / "comfy" / "memory_management.py").is_file()


@dataclass(frozen=True)
class Mode:
    """ComfyUI's flags, and the simulated GPU's capability: None for no GPU.

    `weight_bytes` shrinks the GPU until ComfyUI has only that much for weights.
    """

    flags: tuple[str, ...] = ()
    capability: tuple[int, int] | None = (8, 9)
    weight_bytes: int | None = None
    dynamic_vram: bool = False


MODES = {
    "cpu": Mode(("--cpu", "--use-pytorch-cross-attention"), capability=None),
    "resident": Mode(),
    "partial": Mode(weight_bytes=3 << 20),
    "novram": Mode(("--novram",)),
    "fp16": Mode(capability=(7, 5)),
    "dynamic": Mode(dynamic_vram=True),
}


class Executor:
    """Runs prompts, with `base` as the folder of models, inputs and outputs."""

    prefetched = 0

    def __init__(self, mode, base):
        self.base, self.simulated = base, mode.capability is not None
        for folder in ("custom_nodes", "input", "output"):
            (base / folder).mkdir(parents=True, exist_ok=True)
        self._import_comfyui(mode)
        import execution
        import nodes

        asyncio.run(_load_nodes(nodes))
        self.classes = nodes.NODE_CLASS_MAPPINGS
        if self.simulated:
            self.pack("kernels.fused").BACKENDS.clear()
        # Collections then skip the libraries' objects, which take most of their time.
        gc.freeze()
        server = types.SimpleNamespace(client_id=None, send_sync=lambda *_, **__: None)
        cache = {"ram": 0, "ram_inactive": 0, "lru": 0}
        self.executor = execution.PromptExecutor(server, cache_args=cache)
        self.infos = _Infos(self.classes)

    def _import_comfyui(self, mode):
        sys.path.insert(0, str(COMFYUI))
        # The pack looks for ComfyUI's `server`, whose name the tests' own module has taken.
        sys.modules["server"] = types.SimpleNamespace(PromptServer=None)
        import comfy.options

        comfy.options.enable_args_parsing()
        flags = ["--base-directory", str(self.base), *mode.flags]
        sys.argv[1:] = [*flags, "--disable-pinned-memory"] if self.simulated else flags
        if self.simulated:
            # These look for a real GPU when they are imported.
            importlib.import_module("torch._dynamo")
            with contextlib.suppress(ImportError):
                import comfy_kitchen

                comfy_kitchen.registry.disable("cuda")
                comfy_kitchen.registry.disable("triton")
            simulated_gpu.install(mode.capability)
        import comfy.model_management

        self.management = comfy.model_management
        if self.simulated:
            self.management.NUM_STREAMS = 0
        if mode.weight_bytes:
            reserve = int(self.management.minimum_inference_memory())
            simulated_gpu.state.total = reserve + mode.weight_bytes
        if mode.dynamic_vram:
            simulated_gpu.install_dynamic_vram()
            self._prefetch_without_streams()

    def _prefetch_without_streams(self):
        """The host makes no prefetch queue without streams, but can work through one."""
        import comfy.model_prefetch

        make = comfy.model_prefetch.make_prefetch_queue

        def counted(groups, *arguments):
            with mock.patch.object(self.management, "NUM_STREAMS", 1):
                queue = make(groups, *arguments)
            self.prefetched += len(groups) if queue else 0
            return queue

        comfy.model_prefetch.make_prefetch_queue = counted

    def _device(self):
        return simulated_gpu.running() if self.simulated else contextlib.nullcontext()

    def pack(self, name):
        """Return one of the pack's modules, as ComfyUI imported it."""
        root = self.classes["LoadVARBackbone"].__module__.rsplit(".nodes.", 1)[0]
        return importlib.import_module(f"{root}.{name}")

    def upload(self, path):
        """Copy a file to the input folder, and return its name for Load Image."""
        shutil.copy(path, self.base / "input")
        return path.name

    def run(self, prompt):
        """Return, by node id, the images that each node saved or showed, in [0, 1]."""
        outputs = [
            node
            for node, entry in prompt.items()
            if getattr(self.classes[entry["class_type"]], "OUTPUT_NODE", False)
        ]
        with self._device():
            self.executor.execute(prompt, uuid.uuid4().hex, {}, outputs)
        if not self.executor.success:
            raise WorkflowError(dict(self.executor.status_messages)["execution_error"])
        shown = self.executor.history_result["outputs"]
        return {node: self._read(x["images"]) for node, x in shown.items() if "images" in x}

    def _read(self, images):
        paths = (self.base / x["type"] / x["subfolder"] / x["filename"] for x in images)
        return torch.from_numpy(np.stack([Image.open(x) for x in paths])).permute(0, 3, 1, 2) / 255

    def free(self):
        """Unload the models and empty the cache, as the front end's button does."""
        with self._device():
            self.management.unload_all_models()
            self.executor.reset()
            gc.collect()


async def _load_nodes(nodes):
    assert await nodes.load_custom_node(str(ROOT), module_parent="custom_nodes")
    for name in STOCK_NODES:
        path = COMFYUI / "comfy_extras" / f"{name}.py"
        assert await nodes.load_custom_node(str(path), module_parent="comfy_extras")


class _Infos:
    """The part of the server's /object_info that `workflows` reads."""

    def __init__(self, classes):
        self.classes = classes

    def __getitem__(self, kind):
        inputs = json.loads(json.dumps(self.classes[kind].INPUT_TYPES()))
        return {"input": inputs, "input_order": {key: list(x) for key, x in inputs.items()}}
