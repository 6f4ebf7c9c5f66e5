"""Trains a miniature Infinity on photographs, as a test bed for training recipes.

Its VAE learns plain reconstruction and never sees a condition map. Like the 2B, it has one latent
cell per token. It has 7 scales, and generates 128 x 128.
"""

import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ponderweaver import demo
from ponderweaver.conditions.geometry import resize
from ponderweaver.files.checkpoints import read_checkpoint
from ponderweaver.files.images import read_pixels
from ponderweaver.models.infinity.loading import load_vae
from ponderweaver.models.infinity.quantiser import Quantiser
from ponderweaver.models.infinity.schedule import Schedule
from ponderweaver.models.infinity.transformer import Infinity
from ponderweaver.models.infinity.vae import VAE
from ponderweaver.training.data.survey import survey_data

from . import backbone, tokeniser
from .infinity import save_transformer, save_vae
from .stage import PRECISION, Workspace

BUDGET, SIDE, CROPS_PER_PHOTO = "0.06M", 128, 12
CONFIG = replace(backbone.CONFIG, width=128, hidden=384, bits=tokeniser.CONFIG.channels)
SCHEDULE = Schedule.nearest(1.0, BUDGET)
# The same scales over half of each side, for the VAE's small crops.
HALVED = replace(SCHEDULE, grids=tuple((max(1, h // 2), max(1, w // 2)) for h, w in SCHEDULE.grids))


class Photos:
    """A folder of captioned photographs, as numbered random crops."""

    def __init__(self, folder: Path) -> None:
        examples = survey_data(folder, (), False).examples
        self.captions = [example.caption for example in examples]
        self.pixels = [read_pixels(x.image).expand(1, 3, -1, -1) for x in examples if x.image]

    def crop(self, index: int, side: int = SIDE) -> Tensor:
        """Return a crop, flipped half of the time. A smaller `side` shows less of it."""
        random, photo = np.random.default_rng(index), self.pixels[index % len(self.pixels)]
        size = round(min(photo.shape[2:]) * random.uniform(0.7, 1) * side / SIDE)
        top, left = (random.integers(full - size + 1) for full in photo.shape[2:])
        image = resize(photo[:, :3, top : top + size, left : left + size] / 255, (side, side))
        return image.flip(-1) if random.random() < 0.5 else image


class Reconstruction(nn.Module):
    """Reconstruction through the quantiser, with a few bits flipped as a sampler flips them."""

    def __init__(self, vae: VAE) -> None:
        super().__init__()
        self.vae = vae

    def forward(self, images: Tensor) -> Tensor:
        latent = self.vae.encode(images)
        rate = 0.05 * torch.rand(len(latent), 1, 1, 1, device=latent.device) ** 2
        *_, last = Quantiser(SCHEDULE if images.shape[-1] == SIDE else HALVED, 1).quantise(
            latent.detach(), lambda _, bits: bits ^ (torch.rand_like(bits.float()) < rate)
        )
        rounded = latent + (last.accumulated - latent).detach()
        decoded = self.vae.decoder(rounded.to(self.vae.dtype)).float()
        commitment = F.mse_loss(latent, last.accumulated) + F.relu(latent.abs() - 1).mean()
        return tokeniser.reconstruction_loss(decoded, images) + 0.2 * commitment


def train_vae(space: Workspace, photos: Photos) -> None:
    """Train the VAE. Every fourth batch is two whole images, and the rest eight small crops."""
    torch.manual_seed(0)
    vae = VAE(tokeniser.CONFIG, PRECISION.compute).to(memory_format=torch.channels_last)

    def batch_at(index: int) -> Tensor:
        side, count = (SIDE, 2) if index % 4 == 3 else (SIDE // 2, 8)
        chosen = np.random.default_rng(index).integers(1 << 30, size=count).tolist()
        return torch.cat([photos.crop(x, side) for x in chosen]).to(space.device)

    space.run("vae", Reconstruction(vae), batch_at, space.recipe(2400, 8, 3e-3))
    save_vae(vae, space.models)


def train_transformer(space: Workspace, photos: Photos) -> None:
    """Train the transformer and its text encoder."""
    torch.manual_seed(0)
    vae = load_vae(read_checkpoint(space.models / demo.VAE))
    transformer, captions = Infinity(CONFIG, PRECISION.compute), photos.captions
    text = backbone.new_text_encoder(re.findall(r"\w+|[^\w\s]+", " ".join(captions).lower()))
    latent_of = cache(lambda index: vae.encode(photos.crop(index)))

    def batch_at(index: int) -> backbone.CaptionedLatents:
        crops = CROPS_PER_PHOTO * len(captions)
        chosen = np.random.default_rng(index).integers(crops, size=8).tolist()
        latents = torch.cat(list(map(latent_of, chosen))).to(space.device)
        own = [captions[x % len(captions)] for x in chosen]
        return backbone.CaptionedLatents(Quantiser(SCHEDULE, 1), own, latents)

    objective = backbone.BackboneObjective(transformer, text)
    space.run("transformer", objective, batch_at, space.recipe(1200, 8, 3e-3))
    save_transformer(transformer, text, BUDGET, space.models)
