"""Infinity's three models as one unit, with caches of what they have encoded."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from cachetools import LRUCache
from torch import Tensor

from ..conditions.geometry import Size
from ..files.checkpoints import ModelFileError, read_checkpoint
from ..files.images import digest
from ..models.infinity.loading import load_transformer, load_vae, token_patch
from ..models.infinity.quantiser import Quantiser
from ..models.infinity.schedule import Schedule
from ..models.infinity.text import TextEncoder
from ..models.infinity.transformer import MAX_TEXT_TOKENS, Infinity
from ..models.infinity.vae import VAE
from ..models.ops import TORCH_OPS, Ops
from ..models.precision import Precision
from ..models.scaleweaver.adapter import Adapter, load_adapter
from .runtime import Runtime

TEXT_WORKING_BYTES = 256 << 20
# The VAE's working memory, in units of the decoder's largest activation.
VAE_ENCODING, VAE_DECODING, VAE_IN_STRIPS = 1.9, 3.1, 1.75


class BackboneFiles(NamedTuple):
    """Where a backbone's parts are, and the pixel budget that it was trained at."""

    transformer: Path
    vae: Path
    text_encoder: Path
    budget: str

    @property
    def transformer_bytes(self) -> int:
        """The size of the transformer's tensors."""
        return sum(x.nbytes for x in read_checkpoint(self.transformer).tensors.values())


@dataclass(frozen=True, eq=False)
class Backbone:
    """An Infinity transformer with its VAE and text encoder.

    `budget` is the pixel count that it was trained at, and a token holds `patch` x `patch` latent
    cells.
    """

    transformer: Infinity
    vae: VAE
    text: TextEncoder
    budget: str
    patch: int
    files: BackboneFiles | None = None
    ops: Ops = TORCH_OPS
    _texts: LRUCache = field(default_factory=lambda: LRUCache(16), init=False, repr=False)
    _latents: LRUCache = field(default_factory=lambda: LRUCache(32), init=False, repr=False)
    _adapters: LRUCache = field(default_factory=lambda: LRUCache(16), init=False, repr=False)

    @classmethod
    def load(cls, files: BackboneFiles, precision: Precision, ops: Ops = TORCH_OPS) -> "Backbone":
        """Load the three parts, and refuse ones that do not fit together."""
        transformer = load_transformer(read_checkpoint(files.transformer), precision, ops)
        vae = load_vae(read_checkpoint(files.vae), precision, ops)
        patch = token_patch(transformer, vae, (files.transformer.name, files.vae.name))
        text = TextEncoder.load(files.text_encoder, precision.compute)
        if text.width != transformer.config.text_width:
            raise ModelFileError(
                f"{files.text_encoder.name} gives features of width {text.width}, but "
                f"{files.transformer.name} reads {transformer.config.text_width}. "
                "The released models need google/flan-t5-xl."
            )
        return cls(transformer, vae, text, files.budget, patch, files, ops)

    def quantiser(self, size: Size) -> Quantiser:
        """Return the quantiser of the aspect ratio nearest to an image's."""
        return Quantiser(Schedule.nearest(size[0] / size[1], self.budget), self.patch)

    def canvas(self, quantiser: Quantiser) -> Size:
        """Return the size in pixels at which the model generates."""
        height, width = quantiser.grid()
        return height * self.vae.config.stride, width * self.vae.config.stride

    def canvas_for(self, size: Size) -> Size:
        """Return the size at which the model generates an image of some shape."""
        return self.canvas(self.quantiser(size))

    def adapter(self, path: Path) -> Adapter:
        """Load an adapter for this transformer. A file is read again only if it has changed."""
        key = (path.resolve(), path.stat().st_size, path.stat().st_mtime_ns)
        if key not in self._adapters:
            self._adapters[key] = load_adapter(read_checkpoint(path), self.transformer, self.ops)
        return self._adapters[key]

    def encode_prompt(self, prompt: str, runtime: Runtime) -> Tensor:
        """Return a prompt's T5 features. The encoder is loaded only for a new prompt."""
        if prompt not in self._texts:
            runtime.load([self.text], TEXT_WORKING_BYTES)
            limit = min(MAX_TEXT_TOKENS, self.transformer.config.text_rows)
            self._texts[prompt] = self.text([prompt], limit)[0].cpu()
        return self._texts[prompt]

    @torch.no_grad()
    def _run_vae(
        self, run: Callable[..., Tensor], x: Tensor, pixels: int, units: float, runtime: Runtime
    ) -> Tensor:
        """Encode or decode an image whole if the device has room, and else in strips."""
        unit = pixels * self.vae.config.widths[1] * self.vae.dtype.itemsize
        if units * unit > runtime.room([self.vae]):
            run, units = partial(run, in_strips=True), VAE_IN_STRIPS
        runtime.load([self.vae], int(units * unit))
        return run(x.to(runtime.device)).cpu()

    def encode(self, image: Tensor, runtime: Runtime) -> Tensor:
        """Return the latent of one canvas-sized image, on the CPU."""
        key, pixels = (image.shape, digest(image)), image[0, 0].numel()
        if key not in self._latents:
            latent = self._run_vae(self.vae.encode, image, pixels, VAE_ENCODING, runtime)
            self._latents[key] = latent
        return self._latents[key]

    def decode(self, latent: Tensor, runtime: Runtime) -> Tensor:
        """Return one latent's image, on the CPU."""
        pixels = latent[0, 0].numel() * self.vae.config.stride**2
        return self._run_vae(self.vae.decode, latent, pixels, VAE_DECODING, runtime)

    def preview_colours(self, runtime: Runtime) -> Tensor:
        """Return the affine map from a latent cell to its colour, fitted on a test pattern."""
        cells = 16
        pattern = torch.rand(1, 3, 4, 4, generator=torch.Generator().manual_seed(0))
        colours = F.interpolate(pattern, cells, mode="bilinear")
        image = F.interpolate(pattern, cells * self.vae.config.stride, mode="bilinear")
        inputs = _with_ones(self.encode(image, runtime))[0].flatten(1)
        ridge = torch.eye(len(inputs))
        return torch.linalg.solve(inputs @ inputs.T + ridge, inputs @ colours[0].flatten(1).T)


def _with_ones(latent: Tensor) -> Tensor:
    return F.pad(latent, (0, 0, 0, 0, 0, 1), value=1.0)


def preview_image(latent: Tensor, colours: Tensor) -> Tensor:
    """Return a latent as one pixel per cell, at almost no cost."""
    return torch.einsum("bchw,cd->bdhw", _with_ones(latent.cpu()), colours).clamp(0, 1)
