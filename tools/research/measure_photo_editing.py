"""Editing figures on photographs, which tell a small model's limits from faults in stitching."""

import os
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from ponderweaver import demo
from ponderweaver.conditions.geometry import crop_to_shape, resize
from ponderweaver.demo.scenes import FIRST_UNSEEN, draw_scene
from ponderweaver.files.images import read_image
from ponderweaver.pipelines.infinity import InfinityPipeline
from ponderweaver.training.report import print_table

from .measure_editing import mean, padded, recoloured, square_mask
from .measure_var import colour_is_right

MINIATURE = Path(__file__).parent / "photo_models" / demo.TRANSFORMER
SIZE, MASK_SIDE, PADDING = (256, 256), 96, 64


def round_trip(model: InfinityPipeline, image: Tensor) -> Tensor:
    """Return a square image after the VAE and the quantiser, at its own size."""
    backbone, quantiser = model.backbone, model.backbone.quantiser((1, 1))
    latent = backbone.encode(resize(image, backbone.canvas(quantiser)), model.runtime)
    *_, last = quantiser.quantise(latent)
    return resize(
        backbone.decode(last.accumulated, model.runtime), (image.shape[2], image.shape[3])
    )


def seam_step(image: Tensor) -> float:
    """Return the step in colour across the edge of a left padding, between 8 px blocks."""
    blocks = F.avg_pool2d(image[..., PADDING - 8 : PADDING + 16], 8)
    return 255 * (blocks[..., 0] - blocks[..., 2]).abs().mean().item()


def scores(model: InfinityPipeline, photo: Tensor, seed: int) -> dict[str, float]:
    """Return one photograph's figures."""
    mask, box = square_mask(SIZE, MASK_SIDE, seed)
    images = {"round trip": round_trip(model, photo)}
    for strength in (0.05, 0.3):
        touched = model.with_source(photo, mask=mask, mask_strength=strength)
        images[f"touch-up at {strength}"] = touched("a photo", seed=seed).tensors
    found = {f"Error, {k}": 255 * box.of(x - photo).abs().mean().item() for k, x in images.items()}
    wider = model.with_source(**padded(photo[..., PADDING:], (PADDING, 0, 0, 0)))
    return found | {
        "Step at the seam, photograph": seam_step(photo),
        "Step at the seam, outpainted": seam_step(wider("a photo", seed=seed).tensors),
    }


def pasted_object(model: InfinityPipeline, photo: Tensor, seed: int) -> list[float]:
    """Recolour a demo object that lies on a photograph. Score it, and the change around it."""
    scene = draw_scene(FIRST_UNSEEN + seed, SIZE)
    target, source = recoloured(scene, seed), torch.where(scene.subject, scene.image, photo)
    image = model.with_source(source, prompt=scene.caption)(target.caption, seed=seed).tensors
    change = (image - source).abs()[0][:, ~scene.subject]
    share, mean = change.any(0).float().mean().item(), change.mean().item()
    return [colour_is_right(image[0], target), share, 255 * mean]


@torch.no_grad()
def report(count: int) -> None:
    """Print the tables, for the first JPEG files in `test`, in the folder that `PHOTOS` names."""
    if not (files := sorted(Path(os.environ.get("PHOTOS", "."), "test").glob("*.jpg"))[:count]):
        print("For editing on photographs, set PHOTOS to a folder that holds test/*.jpg.")
        return
    photos = [resize(crop_to_shape(read_image(file), SIZE), SIZE) for file in files]
    models = [InfinityPipeline.load(x, precision="fp32") for x in (MINIATURE, demo.NAME)]
    each = [[scores(model, x, seed) for seed, x in enumerate(photos)] for model in models]
    rows = [[name, *(mean(x[name] for x in own) for own in each)] for name in each[0][0]]
    print_table(["Of 255", "Photo miniature", "Demo"], rows)
    edits = [pasted_object(models[1], x, seed) for seed, x in enumerate(photos)]
    header = ["New colour", "Photograph changed", "Its mean change, of 255"]
    print_table(header, [list(map(mean, zip(*edits, strict=True)))])
