"""Images to condition maps, and how faithful an image is to one."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from . import measures
from .filters import PREPROCESSORS, default_settings
from .geometry import Frame, Size, crop_to_shape, resize
from .kinds import kind_named
from .sets import Condition, Preprocessor, check_batches

DERIVED_KINDS = (*PREPROCESSORS, "depth")
DEPTH_ADVICE = "Choose depth_model on the node, or pass --depth-model or load_depth_model(...)"
Estimator = Callable[[Tensor], Tensor]


class Fidelity(NamedTuple):
    """A measure's name, each image's score, and the images with their faults marked.

    `exact` are the scores with no tolerance, and `size` is the one at which they were taken.
    """

    measure: str
    scores: Tensor
    overlay: Tensor
    exact: Tensor
    size: Size


def make_condition(
    kind: str,
    images: Tensor,
    settings: Mapping[str, float] | None = None,
    depth: Estimator | None = None,
) -> Tensor:
    """Return the images' maps of a kind. Settings that belong to other kinds are ignored."""
    if kind == "depth" and depth is not None:
        return depth(images)
    if kind not in PREPROCESSORS:
        needs = "a Depth Anything model" if kind == "depth" else "an annotator from another pack"
        built_in = ", ".join(DERIVED_KINDS)
        advice = DEPTH_ADVICE if kind == "depth" else f"The pack makes {built_in}"
        raise ValueError(f"Making a {kind} map needs {needs}. {advice}.")
    own = {
        name: value for name, value in (settings or {}).items() if name in default_settings(kind)
    }
    return PREPROCESSORS[kind](images, **own)


def size_within(images: Tensor, side: int) -> Size:
    """Return the images' size, shrunk until its long side is at most `side`. 0 keeps it."""
    height, width = images.shape[-2:]
    factor = min(1, (side or max(height, width)) / max(height, width))
    return max(1, round(height * factor)), max(1, round(width * factor))


def scoring_size(kind: str, images: Tensor, condition: Tensor, side: int = 0) -> Size:
    """Return the size at which to compare images with a condition, in the images' shape.

    Its long side is at most `side`. By default, images shrink to a smaller map of lines: enlarging
    softens edges, so that a preprocessor no longer finds them.
    """
    if not side and kind_named(kind).lines:
        side = max(crop_to_shape(condition, (images.shape[-2], images.shape[-1])).shape[-2:])
    return size_within(images, side)


def fidelity(
    kind: str,
    images: Tensor,
    condition: Tensor,
    settings: Mapping[str, float] | None = None,
    depth: Estimator | None = None,
    tolerance: int = 1,
    side: int = 0,
    preprocessor: Preprocessor | None = None,
) -> Fidelity:
    """Compare the images' own maps with a condition: F1 for canny and MSE for the rest.

    `side` is that of `scoring_size`. With a `preprocessor`, the condition is a photograph.
    """
    check_batches([condition], len(images))
    size = scoring_size(kind, images, condition, side)
    found = make_condition(kind, resize(images, size), settings, depth)
    given = Condition(kind, condition, preprocessor=preprocessor)
    wanted = given.fitted(Frame(size, size)).expand_as(found)
    if kind == "canny":
        name, scores = "F1", measures.edge_f1(found, wanted, tolerance)
        exact = measures.edge_f1(found, wanted, 0)
        marks = measures.edge_overlay(found, wanted, tolerance)
    else:
        name, scores = "MSE", measures.squared_error(found, wanted)
        exact, marks = scores, measures.error_overlay(found, wanted)
    marks = resize(marks, (images.shape[2], images.shape[3]))
    return Fidelity(name, scores, (0.3 * images + marks).clamp(0, 1), exact, size)
