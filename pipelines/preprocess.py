"""Making condition maps from any form of image, with a depth model where one is needed."""

from pathlib import Path

from PIL import Image
from torch import Tensor

from .. import demo
from ..conditions.filters import default_settings
from ..conditions.geometry import Frame, Size, resize
from ..conditions.kinds import parse_kind
from ..conditions.preprocess import make_condition
from ..files.images import ImageLike, read_image, to_pillow
from ..models.depth import DepthEstimator
from .arguments import check_images, converted
from .infinity import InfinityPipeline
from .runtime import choose_device

# The pixels of an image from the released 2B and 8B.
RELEASED_PIXELS = 1024**2


def load_depth_model(model: str | Path) -> DepthEstimator:
    """Load "demo", or a Depth Anything folder, onto the best device."""
    return DepthEstimator.load(demo.resolve(model, demo.DEPTH)).to(choose_device())


def _working_size(size: Size, pipeline: InfinityPipeline | None) -> Size:
    if pipeline:
        return Frame(size, pipeline.backbone.canvas_for(size)).inner
    factor = min(1, (RELEASED_PIXELS / (size[0] * size[1])) ** 0.5)
    return max(1, round(size[0] * factor)), max(1, round(size[1] * factor))


def preprocess(
    image: ImageLike,
    kind: str,
    depth_model: DepthEstimator | None = None,
    *,
    pipeline: InfinityPipeline | None = None,
    **settings: float,
) -> Tensor | Image.Image | list[Image.Image]:
    """Return an image's map: a tensor for a tensor, and otherwise one or several Pillow images.

    A map depends on the resolution, so it is made at the size at which the `pipeline` generates.
    With none, an image that is larger than the released models' is first reduced to that.
    """
    check_images(image=image)
    kind = parse_kind(converted("kind", kind, str))
    if unknown := settings.keys() - default_settings(kind).keys():
        raise ValueError(f"{kind} has no setting {min(unknown)}.")
    if not (depth_model is None or callable(depth_model)):
        raise TypeError("depth_model must come from load_depth_model(...).")
    numbers = {name: converted(name, x, float) for name, x in settings.items() if x is not None}
    pixels = read_image(image)
    # The depth model works at its own size, whatever the image's.
    if kind != "depth":
        pixels = resize(pixels, _working_size((pixels.shape[2], pixels.shape[3]), pipeline))
    maps = make_condition(kind, pixels, numbers, depth_model)
    if isinstance(image, Tensor):
        return maps
    return list(map(to_pillow, maps)) if isinstance(image, list | tuple) else to_pillow(maps[0])
