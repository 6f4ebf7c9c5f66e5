"""What to generate, within stated limits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from .guidance import PerScale
from .speed import SPEEDS

MAX_SIDE = 8192
MAX_BATCH = 256
# Over a whole batch; 12 GB as float32 RGB.
MAX_PIXELS = 1 << 30
SEEDS = 1 << 64
PER_SCALE = ("text_guidance", "image_guidance", "temperature")


@dataclass(frozen=True)
class Request:
    """The settings of one generation. Their defaults are those of every interface.

    A side of 0 follows the source, or the first condition's shape at the trained budget.
    Image i of a batch has the seed `seed + i`. A temperature of 0 always takes the likelier bit.
    A list of values is spread from the first scale to the last.
    """

    prompt: str
    negative: str = ""
    width: int = 0
    height: int = 0
    batch: int = 1
    seed: int = 0
    text_guidance: PerScale = 3.0
    image_guidance: PerScale = 1.0
    temperature: PerScale = 0.5
    top_p: float = 0.97
    speed: str = "exact"

    def __post_init__(self) -> None:
        limits = {
            "width": (0, MAX_SIDE),
            "height": (0, MAX_SIDE),
            "batch": (1, MAX_BATCH),
            "seed": (0, SEEDS - 1),
            "text_guidance": (0, 100),
            "image_guidance": (0, 100),
            "temperature": (0, 100),
            "top_p": (0, 1),
        }
        check_limits(self, limits)
        if self.speed not in SPEEDS:
            raise ValueError(f"Unknown speed {self.speed!r}; use one of {', '.join(SPEEDS)}.")

    def size(self, natural: tuple[int, int]) -> tuple[int, int]:
        """Return (height, width), taking what was left at 0 from a natural size."""
        height, width = natural
        if self.width or self.height:
            return (
                self.height or max(1, round(self.width * height / width)),
                self.width or max(1, round(self.height * width / height)),
            )
        return natural


def check_limits(settings: object, limits: Mapping[str, tuple[float, float]]) -> None:
    """Refuse a setting, or any value of a list of them, that lies outside its limits."""
    for name, (low, high) in limits.items():
        setting = getattr(settings, name)
        for value in [setting] if isinstance(setting, int | float) else setting:
            if not low <= value <= high:
                raise ValueError(f"{name} must be from {low} to {high}, not {value}.")


def check_output(size: tuple[int, int], count: int, is_sources: bool = False) -> None:
    """Refuse, before any work, an output past the limits. A source's own sides have none."""
    too_long = max(size) > MAX_SIDE and not is_sources
    if too_long or count > MAX_BATCH or count * math.prod(size) > MAX_PIXELS:
        raise ValueError(
            f"{count} x {size[1]}x{size[0]} pixels are too much for one run. The limits are "
            f"{MAX_SIDE} pixels a side, {MAX_BATCH} images, and {MAX_PIXELS >> 20} megapixels."
        )


def parse_per_scale(text: str, name: str) -> PerScale:
    """Read one number, or several, separated by spaces, semicolons or a comma and a space."""
    words = text.strip(" []()\t\r\n").replace(", ", " ").replace(";", " ").split()
    if len(words) == 1 and words[0].count(",") > 1:
        words = words[0].split(",")
    try:
        values = [float(word.rstrip(",")) for word in words]
    except ValueError:
        raise ValueError(
            f"{name} must be numbers with a decimal point, such as '4 4 3 2.5', not {text!r}."
        ) from None
    return values[0] if len(values) == 1 else values
