"""The pack's socket types, inputs that several nodes share, and ComfyUI's tensor layouts."""

from comfy_api.latest import io
from torch import Tensor

from ..kernels.pictures import clean_mask, clean_picture
from ..models.precision import PRECISIONS
from ..models.request import SEEDS

CATEGORY = "PonderWeaver"

VARModelType = io.Custom("VAR_MODEL")
ConditionsType = io.Custom("PONDER_CONDITIONS")
ControlNetType = io.Custom("PONDER_CONTROL_NET")


def from_image(image: Tensor, name: str = "image") -> Tensor:
    """Return an IMAGE as a clean picture."""
    return clean_picture((image[..., None] if image.ndim == 3 else image).movedim(-1, 1), name)


def to_image(picture: Tensor) -> Tensor:
    """Return a picture as an IMAGE."""
    return picture.movedim(1, -1).contiguous()


def from_mask(mask: Tensor | None) -> Tensor | None:
    """Return an optional MASK as a clean one."""
    return None if mask is None else clean_mask(mask)


def number(name: str, default: float, maximum: float, tooltip: str) -> io.Input:
    """Return a widget for a number from 0 up."""
    return io.Float.Input(name, default=default, min=0.0, max=maximum, step=0.01, tooltip=tooltip)


def range_inputs(unit: str) -> list[io.Input]:
    """Return the start and end widgets."""
    return [
        number("start", 0.0, 1.0, f"How far through the {unit} it begins to act, from 0 to 1."),
        number("end", 1.0, 1.0, f"How far through the {unit} it stops acting, from 0 to 1."),
    ]


def seed_input(tooltip: str) -> io.Input:
    """Return the seed widget."""
    return io.Int.Input(
        "seed", default=0, min=0, max=SEEDS - 1, control_after_generate=True, tooltip=tooltip
    )


def precision_input() -> io.Input:
    """Return the precision widget."""
    return io.Combo.Input(
        "precision",
        options=list(PRECISIONS),
        default="auto",
        tooltip="auto suits the card. fp8 halves the weights' memory, at some cost in accuracy.",
    )
