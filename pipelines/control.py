"""Adapters attached to a backbone, and the conditions that each one reads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from ..conditions.geometry import resize_mask
from ..conditions.sets import Condition, ConditionSet, Preprocessor, check_range, check_strength
from ..models.scaleweaver.adapter import Adapter


@dataclass(frozen=True, eq=False)
class Control:
    """An adapter in use. With no image, it serves the condition set's maps of its kinds.

    `kind` is the one that it serves, if not all that the adapter has learnt.
    """

    adapter: Adapter
    image: Tensor | None = None
    strength: float = 1.0
    start: float = 0.0
    end: float = 1.0
    mask: Tensor | None = None
    preprocessor: Preprocessor | None = None
    kind: str = ""

    def __post_init__(self) -> None:
        check_range(self.start, self.end)
        check_strength(self.strength)

    @property
    def kinds(self) -> list[str]:
        """The kinds of condition that it reads."""
        return [self.kind] if self.kind else list(self.adapter.config.kinds)

    def limit(self, condition: Condition) -> Condition:
        """Narrow a condition to this control's own range and mask."""
        mask = self.mask if condition.mask is None else condition.mask
        if self.mask is not None and condition.mask is not None:
            size = max((x.shape[2], x.shape[3]) for x in (self.mask, condition.mask))
            mask = resize_mask(condition.mask, size) * resize_mask(self.mask, size)
        return replace(condition.within(self.start, self.end), mask=mask)


class Pairing(NamedTuple):
    """A condition, and the control that reads it."""

    control: Control
    condition: Condition


def _reader(controls: Sequence[Control], kind: str, place: int, maps: int) -> Control:
    """Return the control for the map at one place among the set's `maps` of a kind.

    Like adapters with no image take a map each, in order, and the last takes any that remain.
    """
    readers = [control for control in controls if kind in control.kinds]
    if not readers:
        raise ValueError(
            f"The condition set has a {kind} map, but the model has no {kind} adapter. Attach one "
            "with Apply Reference Attention."
        )
    waiting = [control for control in readers if control.image is None] or readers[-1:]
    alike = [control for control in waiting if control.kinds == waiting[-1].kinds][-maps:]
    return alike[min(place, len(alike) - 1)]


def pair_conditions(controls: Sequence[Control], extra: ConditionSet) -> list[Pairing]:
    """Return the controls' own conditions, then the set's, each with an adapter of its kind."""
    pairs = [
        (c, Condition(c.kinds[0], c.image, preprocessor=c.preprocessor))
        for c in controls
        if c.image is not None
    ]
    kinds = [condition.kind for condition in extra.conditions]
    for index, (kind, condition) in enumerate(zip(kinds, extra.conditions, strict=True)):
        reader = _reader(controls, kind, kinds[:index].count(kind), kinds.count(kind))
        pairs.append((reader, condition))
    for control in controls:
        if control.strength and not any(control is reader for reader, _ in pairs):
            wanted = " or ".join(control.kinds)
            advice = f"give the sampler a condition set with a {wanted} map"
            if set(kinds).intersection(control.kinds):
                advice = f"add another {wanted} map to the set: other adapters read those it has"
            raise ValueError(
                f"A {wanted} adapter has nothing to read. Connect an image to it, or {advice}."
            )
    return [Pairing(control, control.limit(condition)) for control, condition in pairs]
