"""Checks of the types of the Python API's arguments."""

import contextlib
import difflib
from collections.abc import Mapping, Sequence
from dataclasses import fields
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .guidance import PerScale
from .request import Request

# What to use in place of diffusers' arguments.
RENAMED = {
    "negative_prompt": "negative",
    "guidance_scale": "text_guidance",
    "num_images_per_prompt": "batch",
    "num_inference_steps": "speed",
    "lr": "learning_rate",
    "generator": "seed",
    "output_type": "the result's images or tensors",
    "image": "with_source or with_adapter",
    "control_image": "with_adapter",
    "mask_image": "with_source's mask",
}
EXPECTED = {
    str: "a string",
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    PerScale: "a number or a list of numbers",
}


def converted(name: str, value: Any, kind: Any) -> Any:
    """Return a value as one of the `EXPECTED` types. NumPy's and torch's numbers are welcome."""
    if isinstance(value, np.generic | np.ndarray | Tensor):
        value = value.tolist()
    if kind == PerScale and isinstance(value, list | tuple | range):
        return [converted(name, x, float) for x in value]
    if kind is str and isinstance(value, str):
        return value
    if kind is not str and isinstance(value, Real):
        number = float if kind == PerScale else kind
        with contextlib.suppress(ValueError, OverflowError):
            if number is float or number(value) == value:
                return number(value)
    raise TypeError(f"{name} must be {EXPECTED[kind]}, not {value!r:.60}.")


def checked(owner: type, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings in the types of a dataclass's fields. None leaves one at its default."""
    kinds = {field.name: field.type for field in fields(owner) if field.type in EXPECTED}
    for name in settings.keys() - kinds.keys():
        advice = RENAMED.get(name) or ", ".join(difflib.get_close_matches(name, kinds, 1) or kinds)
        raise TypeError(f"There is no setting {name}. Use {advice}.")
    return {name: converted(name, x, kinds[name]) for name, x in settings.items() if x is not None}


def check_images(**images: Any) -> None:
    """Refuse what is no form of image, nor a list of them."""
    for name, given in images.items():
        for image in given if isinstance(given, list | tuple) else [given]:
            if not isinstance(image, str | Path | Image.Image | np.ndarray | Tensor):
                raise TypeError(
                    f"{name} must be a path, a Pillow image, an array or a tensor, "
                    f"not {type(image).__name__}."
                )


def requests_for(prompt: str | Sequence[str], settings: Mapping[str, Any]) -> list[Request]:
    """Return a request for each prompt. A seed of None is drawn from torch's global generator."""
    if settings.get("seed", 0) is None:
        settings = {**settings, "seed": int(torch.randint(1 << 62, ()))}
    prompts = prompt if isinstance(prompt, list | tuple) else [prompt]
    negative = settings.get("negative")
    negatives = negative if isinstance(negative, list | tuple) else [negative] * len(prompts)
    if not prompts or len(negatives) != len(prompts):
        raise ValueError("Give one prompt or more, with one negative for all or one for each.")
    return [
        Request(converted("prompt", x, str), **checked(Request, {**settings, "negative": y}))
        for x, y in zip(prompts, negatives, strict=True)
    ]
