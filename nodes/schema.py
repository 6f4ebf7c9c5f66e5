"""What the node schemas share: socket types, widgets and inputs."""

from collections.abc import Iterable, Mapping
from typing import Any

from comfy_api.latest import io

from ..conditions.maps import INVERSIONS
from ..models.precision import PRECISIONS
from ..pipelines.request import MAX_BATCH, SEEDS
from .catalogue import CATALOGUE

CATEGORY = "PonderWeaver"

VARModelType = io.Custom("VAR_MODEL")
ConditionsType = io.Custom("PONDER_CONDITIONS")
ControlNetType = io.Custom("PONDER_CONTROL_NET")


def node(
    cls: Any, title: str, inputs: list[io.Input], outputs: list[io.Output], **options: Any
) -> io.Schema:
    """Return a node's schema. Its id is the class's name, and its description the docstring."""
    subcategory, aliases = CATALOGUE[cls.__name__]
    about = {"category": f"{CATEGORY}/{subcategory}", "description": cls.__doc__}
    schema = io.Schema(cls.__name__, title, inputs=inputs, outputs=outputs, **about, **options)
    # Not an argument, since older hosts lack the field.
    schema.search_aliases = [*aliases.split(", "), CATEGORY]
    return schema


def widget(
    kind: Any,
    name: str,
    tooltip: str,
    advanced: bool = False,
    shown_if: Mapping[str, bool | list[str]] | None = None,
    **options: Any,
) -> io.Input:
    """Return a widget. Nodes 2.0 folds an `advanced` one away.

    web/widgets.js hides it unless other inputs are in the states that `shown_if` gives: one of
    a list of values, or whether the input is connected or has text.
    """
    made = kind.Input(name, tooltip=tooltip, **options)
    made.extra_dict |= {"advanced": advanced or None, "shown_if": shown_if}
    return made


class KindNode(io.ComfyNode):
    """A node whose `kind` may also have a name that its list lacks, such as hed."""

    @classmethod
    def validate_inputs(cls, kind: str | None = None) -> bool:
        """Leave the kind to `parse_kinds`."""
        return True


def count(name: str, default: int, low: int, high: int, tooltip: str, **options: Any) -> io.Input:
    """Return a widget for a whole number."""
    return widget(io.Int, name, tooltip, default=default, min=low, max=high, **options)


def choice(name: str, options: Iterable[str], tooltip: str, **settings: Any) -> io.Input:
    """Return a dropdown. Its default is the first option, unless one is given."""
    return widget(io.Combo, name, tooltip, options=list(options), **settings)


def text(name: str, tooltip: str, default: str = "", **options: Any) -> io.Input:
    """Return a text widget."""
    return widget(io.String, name, tooltip, default=default, **options)


def batch_size_input() -> io.Input:
    """Return the batch size widget."""
    tooltip = "How many images. At 1, a batch of conditions gives an image each."
    return count("batch_size", 1, 1, MAX_BATCH, tooltip)


def number(name: str, default: Any, maximum: float, tooltip: str, **options: Any) -> io.Input:
    """Return a widget for a number from 0 up."""
    return widget(
        io.Float, name, tooltip, default=default, min=0.0, max=maximum, step=0.01, **options
    )


def range_inputs(unit: str) -> list[io.Input]:
    """Return the start and end widgets."""
    return [
        number("start", 0.0, 1.0, f"How far through the {unit} it begins to act, from 0 to 1."),
        number("end", 1.0, 1.0, f"How far through the {unit} it stops acting, from 0 to 1."),
    ]


def denoising_range_inputs(more: str = "") -> list[io.Input]:
    """Return the start and end widgets of a sampler that may run only the schedule's end."""
    note = (
        "As in Apply ControlNet, it is a share of the whole noise schedule, so with denoise 0.5 "
        f"the run begins at about 0.5.{more}"
    )
    return [
        number("start", 0.0, 1.0, f"When it begins to act, from 0 to 1. {note}"),
        number("end", 1.0, 1.0, f"When it stops acting, from 0 to 1. {note}"),
    ]


def invert_input(**options: Any) -> io.Input:
    """Return the widget that inverts a map."""
    tooltip = "Swaps the map's dark and light. auto does so for edges and sketches on light paper."
    return choice("invert", INVERSIONS, tooltip, default="auto", optional=True, **options)


def selection_outputs(when: str) -> list[io.Output]:
    """Return the outputs that show a `Selection`."""
    sheet = f"A sheet with a legend: which condition each token followed {when}."
    maps = "Each map as the model receives it, after cropping, resizing and inverting."
    return [
        io.Image.Output("selection", display_name="selection", tooltip=sheet),
        io.Image.Output("maps", display_name="maps", tooltip=maps),
    ]


def seed_input(tooltip: str) -> io.Input:
    """Return the seed widget."""
    return io.Int.Input(
        "seed", default=0, min=0, max=SEEDS - 1, control_after_generate=True, tooltip=tooltip
    )


def precision_input(int8: bool = False) -> io.Input:
    """Return the precision widget, for a model that can or cannot multiply in `int8`."""
    integers = (
        " int8 does about the same, and also multiplies in 8 bits, for speed on NVIDIA GPUs. It "
        "needs comfy-kitchen 0.2.31 or later, which a current ComfyUI installs."
    )
    return io.Combo.Input(
        "precision",
        options=[name for name in PRECISIONS if int8 or name != "int8"],
        default="auto",
        tooltip="auto suits the device. fp8 about halves the memory of 16-bit weights, except on "
        f"a Mac, at some cost in accuracy.{integers * int8}",
    )
