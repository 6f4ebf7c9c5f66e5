"""Nodes that make condition maps, and that score an image against one."""

from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from comfy_api.latest import io, ui
from torch import Tensor

from .. import demo
from ..conditions.filters import default_settings
from ..conditions.geometry import resize
from ..conditions.kinds import parse_kind
from ..conditions.maps import load_condition
from ..conditions.preprocess import DERIVED_KINDS, Estimator, fidelity, make_condition, size_within
from ..models.depth import RELEASE, DepthEstimator
from ..pipelines.request import MAX_SIDE
from . import schema
from .host import tensors
from .host.folders import DEPTH_MODELS
from .host.runtime import ComfyRuntime

DEPTH_WORKING_BYTES = 1 << 30


def _settings_inputs() -> list[io.Input]:
    def setting(name: str, low: float, high: float, tooltip: str) -> io.Input:
        kinds = [kind for kind in DERIVED_KINDS if name in default_settings(kind)]
        default, tooltip = default_settings(kinds[0])[name], f"{' and '.join(kinds)}: {tooltip}"
        limits: dict[str, Any] = {"default": default, "min": low, "max": high, "step": 0.5}
        return schema.widget(io.Float, name, tooltip, shown_if={"kind": kinds}, **limits)

    depth_model = schema.choice(
        "depth_model",
        DEPTH_MODELS.options(),
        "depth: a folder in models/depth_anything. The (download) entry fetches 0.1 GB "
        f"once. '{demo.NAME}' knows only the demo scenes.",
        default=RELEASE.choice,
        shown_if={"kind": ["depth"]},
    )
    return [
        schema.choice("kind", DERIVED_KINDS, "The kind of map."),
        setting("low", 0, 2040, "the gradient that continues an edge."),
        setting("high", 0, 2040, "the gradient that starts an edge."),
        setting("radius", 0.5, 100, "the standard deviation, in pixels."),
        setting("cells", 1, 256, "blocks of colour along the short side."),
        setting("softness", 0.5, 20, "the lines' spread, in pixels."),
        depth_model,
    ]


@lru_cache(1)
def _load_depth_model(path: Path, _stamp: str) -> DepthEstimator:
    return DepthEstimator.load(path)


def depth_estimator(choice: str) -> Estimator:
    """Return an estimator that loads its model only if it is called."""

    def load() -> DepthEstimator:
        return _load_depth_model(DEPTH_MODELS.path(choice), DEPTH_MODELS.stamp(choice))

    def estimate(images: Tensor) -> Tensor:
        model = load()
        ComfyRuntime().load([model], DEPTH_WORKING_BYTES)
        return model(images)

    # A training run tells depth models apart by their weights.
    estimate.state_dict = torch.inference_mode()(lambda: load().state_dict())  # type: ignore[attr-defined]
    return estimate


class PreprocessCondition(schema.KindNode):
    """Makes a condition map from an image, exactly as training does."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        max_side = schema.count(
            "max_side",
            0,
            0,
            MAX_SIDE,
            "Shrinks a larger image to this long side first, which saves time. 0 keeps its size. "
            "The pack's control nodes make any map but depth again, at the model's size.",
            optional=True,
        )
        image = io.Image.Input("image", tooltip="The images.")
        inputs = [image, *_settings_inputs(), max_side]
        outputs = [io.Image.Output(tooltip="The maps.")]
        return schema.node(cls, "Preprocess Condition (Canny Edge, Depth)", inputs, outputs)

    @classmethod
    def execute(
        cls, image: Tensor, kind: str, depth_model: str, max_side: int = 0, **settings: Any
    ) -> io.NodeOutput:
        kind, images = parse_kind(kind), tensors.from_image(image)
        make = partial(make_condition, kind, settings=settings, depth=depth_estimator(depth_model))
        maps = tensors.to_image(make(resize(images, size_within(images, max_side))))
        # The depth model works at its own size, whatever the image's.
        if kind != "depth":
            tensors.made_from[maps] = image, make
        return io.NodeOutput(maps)


class ConditionFidelity(schema.KindNode):
    """Scores how closely images follow a condition: F1 for canny, and MSE for the other kinds."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            io.Image.Input("image", tooltip="The generated images."),
            io.Image.Input("condition", tooltip="The map that they were meant to follow."),
            *_settings_inputs(),
            schema.count(
                "tolerance",
                1,
                0,
                16,
                "canny: how many pixels away an edge still counts. 0 is exact overlap.",
                shown_if={"kind": ["canny"]},
            ),
            schema.invert_input(),
            schema.count(
                "generated_size",
                0,
                0,
                MAX_SIDE,
                "The long side, in pixels, at which the model generated, if the images "
                "were enlarged since. 0 is the size that ScaleWeaver Sampler generated at. For "
                "other images it is their own, or that of a smaller map of lines.",
                optional=True,
            ),
        ]
        outputs = [
            io.Float.Output("score", display_name="score", tooltip="The mean over the batch."),
            io.Image.Output(
                "overlay",
                display_name="overlay",
                tooltip="Red marks errors. For canny, green is matched and blue is unasked.",
            ),
            io.Float.Output(
                "exact_score", display_name="exact_score", tooltip="The score with no tolerance."
            ),
        ]
        return schema.node(cls, "Condition Fidelity", inputs, outputs, is_output_node=True)

    @classmethod
    def execute(
        cls,
        image: Tensor,
        condition: Tensor,
        kind: str,
        depth_model: str,
        tolerance: int,
        invert: str = "auto",
        generated_size: int = 0,
        **settings: Any,
    ) -> io.NodeOutput:
        given = load_condition(kind, **tensors.map_arguments(condition, invert))
        result = fidelity(
            given.kind,
            tensors.from_image(image),
            given.image,
            settings,
            depth_estimator(depth_model),
            tolerance,
            generated_size or tensors.generated_side.get(image, 0),
            given.preprocessor,
        )
        score, exact = result.scores.mean().item(), result.exact.mean().item()
        text = [f"{result.measure} {score:.3f}"]
        text += [f"exact F1 {exact:.3f}"] * (given.kind == "canny")
        text.append(f"at {result.size[1]}x{result.size[0]}")
        if len(result.scores) > 1:
            text.append("each " + " ".join(f"{x:.3f}" for x in result.scores))
        overlay = tensors.to_image(result.overlay)
        shown = ui.PreviewImage(overlay, cls=cls).as_dict() | {"text": text}
        return io.NodeOutput(score, overlay, exact, ui=shown)
