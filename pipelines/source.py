"""A source image to vary, inpaint, outpaint or edit, and its settings."""

from dataclasses import dataclass, replace

from torch import Tensor

from ..conditions.geometry import cover
from ..conditions.sets import batch_entry
from .request import MAX_SIDE, check_limits
from .speed import PUBLISHED_SCALES

# The shares of the scales that are forced at full strength. Edits follow AREdit, which sets
# the overall colours. Padding takes as many as the default variation.
EDIT_SHARE, PADDING_SHARE = 2 / PUBLISHED_SCALES, 4 / PUBLISHED_SCALES
# Up to this mask strength, a touch-up keeps all of the source's detail.
TOUCH_UP = 0.4
STRENGTHS = ("strength", "mask_strength", "prompt_strength")
DISTANCES = ("grow", "feather", "context")


@dataclass(frozen=True, eq=False)
class Source:
    """An image to start from, with any `alpha` to hand on to the output.

    With a `mask`, only its inside changes, by `mask_strength`. With a `prompt` that describes the
    image, only what the new prompt disagrees with changes, by `prompt_strength`. With neither,
    `strength` is the share of scales generated. `grow`, `feather` and `context` are in pixels.
    An image with a mask may be in 8 bits, and then only its crops are converted.
    """

    image: Tensor
    strength: float = 0.7
    mask: Tensor | None = None
    prompt: str = ""
    mask_strength: float = 1.0
    prompt_strength: float = 0.5
    grow: int = 3
    feather: int = 8
    context: int = 0
    alpha: Tensor | None = None

    def __post_init__(self) -> None:
        check_limits(
            self, dict.fromkeys(STRENGTHS, (0, 1)) | dict.fromkeys(DISTANCES, (0, MAX_SIDE))
        )
        object.__setattr__(self, "prompt", self.prompt.strip())
        if self.mask is not None:
            height, width = self.image.shape[2:]
            if height != width and self.mask.shape[2:] == (width, height):
                raise ValueError(
                    f"The mask is {height}x{width} and its image {width}x{height}, so one of them "
                    "is turned. Paint the mask on the image as a viewer shows it."
                )
            object.__setattr__(self, "mask", cover(self.mask, (height, width)))

    @property
    def batches(self) -> list[Tensor]:
        """Its tensors that may hold one entry per image."""
        return [self.image] if self.mask is None else [self.image, self.mask]

    def for_image(self, index: int) -> "Source":
        """Return the source of one image of the batch."""
        mask, alpha = (
            None if x is None else batch_entry(x, index) for x in (self.mask, self.alpha)
        )
        return replace(self, image=batch_entry(self.image, index), mask=mask, alpha=alpha)

    def ignored(self) -> dict[str, str]:
        """Return each setting that is off its default and has no effect, with the reason."""
        reasons = {}
        if self.mask is not None or self.prompt:
            reasons["strength"] = "a mask takes mask_strength, and a source prompt prompt_strength"
        if self.mask is None:
            reasons |= dict.fromkeys(("mask_strength", *DISTANCES), "there is no mask")
        if not self.prompt:
            reasons["prompt_strength"] = "there is no source prompt"
        return {x: why for x, why in reasons.items() if getattr(self, x) != getattr(Source, x)}

    @property
    def kept_detail(self) -> float:
        """The share that an edit keeps of the detail that the model cannot see.

        A replacement keeps none, so that no trace shows of what was removed.
        """
        if self.prompt or self.mask is None:
            return float(bool(self.prompt))
        return min(1, (1 - self.mask_strength) / (1 - TOUCH_UP))

    def forced_scales(self, scales: int, padding: bool = False) -> float:
        """Return how many leading scales are the source's own. All of them leave it untouched.

        An edit may keep a fraction of a scale. A prompt edit frees its scales up to the default
        strength, and from there only the margin of bit keeping falls.
        """
        if self.mask is None and not self.prompt:
            return int((1 - self.strength) * scales + 0.5 + 1e-6)
        strength = 1.0 if self.mask is None else self.mask_strength
        if self.prompt and not padding:
            strength *= min(1, self.prompt_strength / Source.prompt_strength)
        least = round((PADDING_SHARE if padding else EDIT_SHARE) * scales)
        return scales - strength * (scales - least)
