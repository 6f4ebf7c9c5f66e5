"""Conditions, and the sets of them that every sampler takes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from .geometry import Frame, stretch
from .kinds import kind_named

Preprocessor = Callable[[Tensor], Tensor]


POLICIES = ("auto", "learned", "content", "blend", "first", "sum", "alternate")
PATCH_SIZES = (2, 4, 8)
MAX_CONDITIONS = 16


@dataclass(frozen=True, eq=False)
class Condition:
    """A condition map, (batch, 3, height, width), with where and when it may act.

    `strength` multiplies the control wherever this map is followed: one number, or several spread
    from the run's first step to its last. `weight`, times the strength, sets its share of the
    patches or steps that other conditions also cover. `start` and `end` are shares of the run.
    With a `preprocessor`, `image` is a photograph, and the map is made from it at the model's size.
    """

    kind: str
    image: Tensor
    weight: float = 1.0
    mask: Tensor | None = None
    start: float = 0.0
    end: float = 1.0
    preprocessor: Preprocessor | None = None
    strength: float | Sequence[float] = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.weight < math.inf:
            raise ValueError(f"A condition's weight must be 0 or more, not {self.weight}.")
        if not self.strengths or not all(0 <= x < math.inf for x in self.strengths):
            raise ValueError(f"A condition's strength must be 0 or more, not {self.strength}.")
        check_range(self.start, self.end)

    @property
    def strengths(self) -> list[float]:
        """Its strengths, from the first step to the last."""
        return np.ravel(self.strength).tolist()

    def strength_at(self, step: int, steps: int) -> float:
        """Return its strength at one of a run's steps."""
        return spread(self.strengths, steps)[step]

    def fitted(self, frame: Frame) -> Tensor:
        """Return the map as the model receives it."""
        if self.preprocessor:
            return self.preprocessor(frame.place(self.image))
        return frame.place(self.image, kind_named(self.kind).resize)

    def fitted_mask(self, frame: Frame) -> Tensor | None:
        """Return the mask, lined up with the fitted map."""
        return None if self.mask is None else frame.place(stretch(self.mask, self.image))

    def within(self, start: float, end: float) -> "Condition":
        """Narrow the condition's range to another. Ranges that do not meet leave it empty."""
        end = min(self.end, end)
        return replace(self, start=min(max(self.start, start), end), end=end)

    def is_active(self, now: float, time: Callable[[float], float] = float) -> bool:
        """Tell whether the range holds a moment. `time` turns a share of the run into its unit."""
        # ComfyUI's ControlNets compare in float32, which decides a step that lies on the border.
        now, *ends = np.array([now, time(self.start), time(self.end)], np.float32).tolist()
        low, high = sorted(ends)
        return self.start < self.end and low <= now <= high

    @property
    def batches(self) -> list[Tensor]:
        """Its tensors that may hold one entry per image."""
        return [self.image] if self.mask is None else [self.image, self.mask]

    def for_image(self, index: int) -> "Condition":
        """Return the condition of one image of the batch."""
        mask = None if self.mask is None else batch_entry(self.mask, index)
        return replace(self, image=batch_entry(self.image, index), mask=mask)


@dataclass(frozen=True)
class ConditionSet:
    """Conditions, and how to choose among them. A patch of size 2 is one token.

    `rounds` is for the learned policy; 0 takes the number that the control net was trained with.
    """

    conditions: tuple[Condition, ...] = ()
    patch_size: int = 2
    policy: str = "auto"
    rounds: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "conditions", tuple(self.conditions))
        if self.policy not in POLICIES:
            raise ValueError(f"Unknown policy {self.policy!r}; use one of {', '.join(POLICIES)}.")
        if self.patch_size not in PATCH_SIZES:
            raise ValueError(f"The patch size must be one of {PATCH_SIZES}, not {self.patch_size}.")
        if len(self.conditions) > MAX_CONDITIONS:
            raise ValueError(f"{len(self.conditions)} conditions; the limit is {MAX_CONDITIONS}.")

    @property
    def batches(self) -> list[Tensor]:
        """Its tensors that may hold one entry per image."""
        return [batch for condition in self.conditions for batch in condition.batches]

    def within(self, start: float, end: float) -> "ConditionSet":
        """Narrow every condition's range to another."""
        check_range(start, end)
        return replace(self, conditions=tuple(c.within(start, end) for c in self.conditions))


def spread(values: Sequence[float], count: int) -> list[float]:
    """Return a value for each step, interpolated from the first step's to the last's."""
    places = np.linspace(0, max(1, count - 1), len(values))
    return np.interp(range(count), places, values).tolist()


def check_policy(conditions: ConditionSet) -> None:
    """Refuse the policy that only a PixelPonder control net can serve."""
    if conditions.policy == "learned":
        raise ValueError("The learned policy needs a PixelPonder control net. Choose auto.")


def check_range(start: float, end: float) -> None:
    """Refuse a range that is not a part of the run."""
    if not 0 <= start <= end <= 1:
        raise ValueError(f"Need 0 <= start <= end <= 1, but start is {start} and end is {end}.")


def check_strength(strength: float) -> None:
    """Refuse a strength that is not a finite number."""
    if not math.isfinite(strength):
        raise ValueError(f"The control's strength must be a finite number, not {strength}.")


def check_batches(batches: list[Tensor], count: int) -> None:
    """Refuse maps or masks that are neither one for all images nor one for each."""
    for batch in batches:
        if len(batch) not in (1, count):
            raise ValueError(
                f"A condition, source or mask has {len(batch)} entries for a batch of {count}. "
                "Give one for all images, or one per image."
            )


def batch_count(batches: list[Tensor], asked: int = 1) -> int:
    """Return how many images to make. Asking for one gives one per entry."""
    count = asked if asked > 1 else max(map(len, batches), default=1)
    check_batches(batches, count)
    return count


def batch_entry(batch: Tensor, index: int) -> Tensor:
    """Return one image's entry, of a batch that may hold one for all."""
    return batch if len(batch) == 1 else batch[index : index + 1]


NO_CONDITIONS = ConditionSet()
