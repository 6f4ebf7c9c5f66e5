"""The training nodes. Each loads its own copy of the backbone, so the loaded one stays as it is."""

import contextlib
import re
import uuid
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import comfy.model_management as management
import folder_paths
import nodes as stock_nodes
import torch
from comfy_api.latest import io, ui
from comfy_execution.graph_utils import ExecutionBlocker, is_link

from .. import demo
from ..conditions.kinds import KINDS, parse_kinds
from ..models import depth
from ..models.pixelponder.control_net import ControlNetConfig
from ..pipelines.infinity import InfinityPipeline
from ..training.recipe import ADAPTER_RECIPES, Recipe
from . import schema
from .host import tensors
from .host.flux_training import gradients_through_flux
from .host.folders import ADAPTERS, CONTROL_NETS, DEPTH_MODELS, FLUXES, Choices
from .preprocess import depth_estimator

AUTO, NONE = "auto", "none"
DEMO_DATA, DEMO_SCENES = "demo scenes", 400
DATA_SUFFIXES = (".txt", ".jsonl", ".csv")


def _datasets() -> dict[str, Path]:
    entries = sorted(Path(folder_paths.get_input_directory()).glob("[!.]*"))
    # ComfyUI keeps the first two folders for itself.
    own = (x for x in entries if x.name not in ("3d", "clipspace"))
    return {x.name: x for x in own if x.is_dir() or x.suffix.lower() in DATA_SUFFIXES}


def _inputs(folder: str) -> list[io.Input]:
    own = "0 is the recipe's, which follows the model's size."
    return [
        schema.choice(
            "data",
            [*_datasets(), DEMO_DATA],
            "From ComfyUI's input folder: a folder of images, with or without captions, a table, "
            f"or a text file of prompts. '{DEMO_DATA}' are drawn by the pack.",
        ),
        schema.text(
            "name",
            f"The result is NAME.safetensors in models/{folder}. The same name continues a run.",
            "my_control",
        ),
        schema.count("steps", 0, 0, 10_000_000, f"Raise it to train further. {own}"),
        schema.count("batch_size", 0, 0, 4096, f"Images per step. {own}"),
        schema.count("micro_batch", 0, 0, 4096, f"Images in memory at once. {own}"),
        io.Float.Input(
            "learning_rate",
            default=0.0,
            min=0.0,
            max=1.0,
            step=1e-6,
            round=False,
            tooltip=f"The optimiser's rate. {own}",
        ),
        schema.count(
            "save_every", Recipe.save_every, 1, 1_000_000, "Steps between saves of the model."
        ),
        schema.choice(
            "depth_model",
            [AUTO, *DEPTH_MODELS.options()],
            "Makes depth maps that the data lacks. auto is Depth Anything V2 Small, a download of "
            "0.1 GB, or for the demo scenes the demo's.",
        ),
    ]


def _hours_input() -> io.Input:
    tooltip = (
        "Fits the whole schedule into this time. At 0, steps or the recipe sets the length. With "
        "steps set too, the run ends at whichever comes first."
    )
    return io.Float.Input(
        "hours", default=0.0, min=0.0, max=10_000, step=0.01, optional=True, tooltip=tooltip
    )


def _schema(node: Any, title: str, inputs: list[io.Input]) -> io.Schema:
    outputs = [
        io.Image.Output(
            "loss", display_name="loss", tooltip="The loss and the held-out loss, by step."
        ),
        io.Image.Output("sample", display_name="sample", tooltip="Conditions and an image."),
    ]
    return schema.node(
        node,
        title,
        inputs,
        outputs,
        hidden=[io.Hidden.unique_id],
        is_output_node=True,
    )


@contextlib.contextmanager
def _training(
    choices: Choices,
    data: str,
    name: str,
    depth_model: str,
    start_from: str = NONE,
    **settings: Any,
) -> Iterator[Any]:
    """Yield a job, with the GPU emptied and gradients on."""
    from accelerate import PartialState

    from ..training.data.demo_scenes import write_scenes
    from ..training.job import Job

    name = name.strip().removesuffix(".safetensors")
    if not re.fullmatch(r"\w([\w .-]{0,98}\w)?", name):
        raise ValueError(
            f"The name {name!r} may hold only letters, digits, spaces, '.', '_' and '-'."
        )
    runs = Path(folder_paths.get_output_directory()) / "ponderweaver_runs"
    write_demo_data = partial(write_scenes, runs / "demo_scenes", range(DEMO_SCENES))
    sources = {name: path.absolute for name, path in _datasets().items()}
    if not (find := (sources | {DEMO_DATA: write_demo_data}).get(data)):
        raise ValueError(f"There is no {data} in ComfyUI's input folder.")
    source = find()
    out = choices.models.folders[0] / f"{name}.safetensors"
    if depth_model == AUTO:
        depth_model = demo.NAME if data == DEMO_DATA else depth.RELEASE.choice
    job = Job(
        source,
        out,
        runs / choices.folder / name,
        runs / "cache",
        {setting: value for setting, value in settings.items() if value},
        torch.inference_mode()(depth_estimator(depth_model)),
        None if start_from == NONE else choices.path(start_from),
        source if data == DEMO_DATA else Path(folder_paths.get_input_directory()),
    )
    PartialState(cpu=management.get_torch_device().type == "cpu")
    management.unload_all_models()
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield job
    finally:
        management.soft_empty_cache()


def _others_wait(node: Any) -> bool:
    """Tell whether the prompt has an output node that does not depend on this one."""
    prompt, own = node.hidden.prompt, node.hidden.unique_id

    @cache
    def depends(other: str) -> bool:
        links = filter(is_link, prompt[other]["inputs"].values())
        return other == own or any(depends(source) for source, _ in links)

    classes = {key: stock_nodes.NODE_CLASS_MAPPINGS[x["class_type"]] for key, x in prompt.items()}
    return any(getattr(x, "OUTPUT_NODE", False) and not depends(key) for key, x in classes.items())


def _train(node: Any, run: Any) -> io.NodeOutput:
    """Train, and show where the run ended. After Cancel, the nodes that follow do not run."""
    from .host.training_progress import NodeCallback

    callback = NodeCallback()
    try:
        outcome = run.train(callback)
    except management.InterruptProcessingException:
        if not (last := callback.last):
            raise
        plot = callback.finish(run.job.out, last.losses, last.scores, cancelled=True)
        # The run has saved, so it has not failed. But only an error stops the other branches.
        if _others_wait(node):
            raise
        outputs = [ExecutionBlocker(None)] * 2
    else:
        plot = callback.finish(outcome.file, outcome.losses, outcome.scores)
        outputs = [tensors.to_image(plot), tensors.to_image(outcome.sample)]
    return io.NodeOutput(*outputs, ui=ui.PreviewImage(tensors.to_image(plot), cls=node))


class TrainScaleWeaverAdapter(schema.KindNode):
    """Trains a ScaleWeaver adapter for one kind of condition, or for several."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            schema.VARModelType.Input("model", tooltip="The backbone. It is not changed."),
            schema.choice("kind", KINDS, "The condition to learn.", shown_if={"kinds": False}),
            *_inputs(ADAPTERS.folder),
            schema.count(
                "rank", Recipe.rank, 1, 256, "LoRA's rank.", shown_if={"start_from": [NONE]}
            ),
            io.Boolean.Input(
                "low_memory",
                default=False,
                tooltip="For 12 GB GPUs: an fp8 backbone. The paper's recipe also leaves out the "
                "two finest scales.",
            ),
            _hours_input(),
            schema.choice(
                "recipe",
                [AUTO, *ADAPTER_RECIPES],
                "overnight stops at 8 hours, unless steps or hours is set. paper takes days. auto "
                "is the run's own, or paper if a learning rate is set, or else overnight.",
                optional=True,
            ),
            schema.choice(
                "start_from",
                [NONE, *ADAPTERS.options()],
                "An adapter to start from. The new one takes its rank.",
                optional=True,
            ),
            schema.text(
                "kinds",
                "Replaces kind: several, such as 'canny, depth', or any name whose maps come with "
                "the data, such as 'lineart'.",
                optional=True,
            ),
        ]
        return _schema(cls, "Train ScaleWeaver Adapter", inputs)

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> str:
        # It may have been cancelled, or the data changed. A finished run only checks the data.
        return uuid.uuid4().hex

    @classmethod
    def execute(
        cls,
        model: InfinityPipeline,
        kind: str,
        low_memory: bool,
        recipe: str = AUTO,
        kinds: str = "",
        **settings: Any,
    ) -> io.NodeOutput:
        from ..training.scaleweaver.job import AdapterJob

        assert model.backbone.files
        if settings.get("start_from", NONE) != NONE:
            del settings["rank"]
        with _training(ADAPTERS, **settings) as job:
            chosen = parse_kinds(kinds.strip() or kind)
            run = AdapterJob(model.backbone.files, chosen, job, recipe, low_memory)
            return _train(cls, run)


class TrainPonderControlNet(io.ComfyNode):
    """Trains a PixelPonder control net, with its selector, for several kinds of condition."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            io.Clip.Input("clip", tooltip="FLUX's text encoders."),
            io.Vae.Input("vae", tooltip="FLUX's VAE."),
            io.Combo.Input(
                "flux", FLUXES.options(), tooltip="From models/diffusion_models, or the demo's."
            ),
            io.String.Input(
                "kinds",
                default=", ".join(ControlNetConfig.kinds),
                tooltip="The conditions to learn; a selector needs two or more. Pose maps must "
                "come with the data.",
            ),
            *_inputs(CONTROL_NETS.folder),
            io.Int.Input(
                "selector_width",
                default=0,
                min=0,
                max=8192,
                step=32,
                tooltip="0 is FLUX's own width, as in the paper, or at most 512 in fine-tuning, "
                "which needs far less memory. A net to start from keeps any selector that it has.",
            ),
            io.Boolean.Input(
                "low_memory",
                default=False,
                tooltip="Keeps the frozen FLUX in fp8, as fine-tuning always does.",
            ),
            _hours_input(),
            schema.choice(
                "start_from",
                [NONE, *CONTROL_NETS.options()],
                "A control net to fine-tune, with LoRA and a selector. That is sized for a 24 GB "
                "GPU, with FLUX in fp8.",
                optional=True,
            ),
        ]
        return _schema(cls, "Train Ponder Control Net", inputs)

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> str:
        return uuid.uuid4().hex

    @classmethod
    def execute(
        cls,
        clip: Any,
        vae: Any,
        flux: str,
        kinds: str,
        selector_width: int,
        low_memory: bool,
        **settings: Any,
    ) -> io.NodeOutput:
        from ..training.pixelponder.job import PonderJob
        from .host.flux_parts import flux_parts

        chosen, path = parse_kinds(kinds), FLUXES.path(flux)
        with _training(CONTROL_NETS, **settings) as job, gradients_through_flux():
            parts = flux_parts(path, clip, vae, low_memory or bool(job.start_from))
            return _train(cls, PonderJob(parts, chosen, job, selector_width))
