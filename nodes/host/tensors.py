"""Between ComfyUI's IMAGE tensors, which have their channels last, and the pack's."""

from typing import Any

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ...conditions.selection_sheet import Selection
from ...files.images import clean_image

# The IMAGE and the preprocessor behind each map that Preprocess Condition has made.
made_from = WeakTensorKeyDictionary()
# The long side at which the VAR sampler generated each IMAGE, before it was resized.
generated_side = WeakTensorKeyDictionary()


def channels_first(image: Tensor) -> Tensor:
    """Return an IMAGE as (batch, channels, height, width), with any alpha."""
    return (image[..., None] if image.ndim == 3 else image).movedim(-1, 1)


def from_image(image: Tensor) -> Tensor:
    """Return an IMAGE as float32 RGB, channels first."""
    return clean_image(channels_first(image))


def to_image(tensor: Tensor) -> Tensor:
    """Return a channels-first tensor as an IMAGE."""
    return tensor.movedim(1, -1).contiguous()


def selection_images(selection: Selection) -> tuple[Tensor, Tensor]:
    """Return a selection's sheet and its fitted maps, as IMAGEs."""
    return to_image(selection.sheet()), to_image(selection.fitted_maps())


def map_arguments(image: Tensor, invert: str) -> dict[str, Any]:
    """Return an IMAGE as the arguments of `load_condition`.

    A map straight from Preprocess Condition is made again at the model's size, as in training.
    """
    if image in made_from and invert != "yes":
        photograph, preprocessor = made_from[image]
        return {"image": channels_first(photograph), "preprocess": preprocessor}
    return {"image": channels_first(image), "invert": invert}
