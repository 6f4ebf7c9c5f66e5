"""From a prompt, conditions and a source to images, on Infinity."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..conditions.geometry import Frame, Size, crop_to_shape, resize, resize_mask
from ..conditions.maps import logger
from ..conditions.selection_sheet import Selection
from ..conditions.sets import ConditionSet, batch_count, batch_entry
from ..files.images import clean_image, to_pillow
from ..models.infinity.quantiser import Quantised, Quantiser
from .backbone import Backbone, preview_image
from .control import Control, Pairing, pair_conditions
from .control_plan import ControlPlan
from .editing import NO_EDIT, Edit, agreement, depth_into, disagreement, keep_margin
from .guidance import guidance_branches, per_scale
from .placement import place
from .request import SEEDS, Request, check_output
from .runtime import Runtime
from .sampling import ScalePredictor, sample
from .scale_selection import scale_selection
from .source import Source
from .sparsity import Sparsity
from .speed import PUBLISHED_SCALES, preset_for
from .stitching import changed_cells
from .style import Style, StyleShift
from .tiles import Tile, source_tiles

MAP_SHRINK = 4
# A preview skips pixels of an image with twice this side or more.
PREVIEW_SIDE = 600
# A prompt edit is located without the last three scales, which are most of the work.
LOCATING_SHARE = 10 / PUBLISHED_SCALES

# The features of a prompt, and of what guidance moves away from.
Texts = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Output:
    """The result of one call.

    `pixels` holds the images as (batch, 3, height, width), with a fourth channel for a source's
    alpha. They are float32, unless they are an inpainted 8-bit source. `routing` tells which
    condition each token of the first image, or of its first crop, read.
    """

    pixels: Tensor
    routing: Selection

    @property
    def selection(self) -> Tensor:
        """A map per scale, coloured by condition."""
        height, width = (side // MAP_SHRINK for side in self.routing.size)
        return torch.stack([self.routing.panel(x, (height, width)) for x in self.routing.shares])

    @cached_property
    def tensors(self) -> Tensor:
        """The images, as float32 in [0, 1]."""
        return self.pixels if self.pixels.is_floating_point() else self.pixels / 255

    @property
    def images(self) -> list[Image.Image]:
        """The images, for Pillow."""
        if self.pixels.is_floating_point():
            return [to_pillow(tensor) for tensor in self.pixels]
        return [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in self.pixels]


class _Job(NamedTuple):
    """A tile of image `number`, with all that the VAE has encoded for it."""

    number: int
    tile: Tile
    quantiser: Quantiser
    plan: ControlPlan | None
    source_latent: Tensor | None
    style: StyleShift | None


class Generation:
    """One call, whose requests differ only in their texts.

    Each model does its work for the whole batch before the next is loaded.
    """

    def __init__(
        self,
        backbone: Backbone,
        controls: Sequence[Control],
        source: Source | None,
        style: Style | None,
        conditions: ConditionSet,
        requests: Sequence[Request],
        runtime: Runtime,
    ) -> None:
        self.backbone, self.source, self.requests, request = backbone, source, requests, requests[0]
        self.style = style if style and style.strength else None
        self.request, self.conditions, self.runtime = request, conditions, runtime
        self._plans: dict[tuple[int, Frame], ControlPlan] = {}
        # An adapter at strength 0 still sets the size and the count, so that runs can be compared.
        self.given = pair_conditions(controls, conditions)
        self.pairings = [pairing for pairing in self.given if pairing.control.strength]
        batches = [batch for _, condition in self.given for batch in condition.batches]
        batches += (source.batches if source else []) + ([style.image] if style else [])
        self.count = batch_count(batches, request.batch * len(requests))
        self.size = self._output_size()
        check_output(self.size, self.count, bool(source and source.image.shape[2:] == self.size))

        self.scales = len(backbone.quantiser(self.size).schedule)
        forced = source.forced_scales(self.scales) if source else 0
        self.preset = preset_for(request.speed, self.scales, int(forced))
        self.text_guidance, self.image_guidance = self.preset.apply(
            per_scale(request.text_guidance, self.scales, "text_guidance"),
            per_scale(request.image_guidance, self.scales, "image_guidance"),
        )
        self.temperatures = per_scale(request.temperature, self.scales, "temperature")

    @torch.no_grad()
    def run(self) -> Output:
        """Generate the batch, one tile at a time, so that each depends on its own seed alone."""
        runtime, described = self.runtime, self.source.prompt if self.source else ""
        prompts = [
            (self.texts(x), self.texts(replace(x, prompt=described)) if described else None)
            for x in self.requests
        ]
        jobs = [self.prepare(i, tile) for i in range(self.count) for tile in self.tiles(i)]
        colours = self.backbone.preview_colours(runtime) if runtime.previews else None

        done, total, latents = 0, len(jobs) * (self.scales + 1), []
        routing = None
        for job in jobs:
            texts, source_texts = prompts[job.number * len(prompts) // self.count]
            edit = self.edit(job, texts, source_texts)
            routing = routing or self.selection(job, edit)
            for latent in self.latents(job, texts, edit):
                done += 1
                preview = None if colours is None else preview_image(latent, colours)
                runtime.report(done, total, preview)
            latents.append(latent)
        output = self.background()
        for job, latent in zip(jobs, latents, strict=True):
            image, done = output[job.number : job.number + 1, :3], done + 1
            self.finish(job, latent, image)
            if output.shape[1] > 3:
                job.tile.reveal(output[job.number : job.number + 1, 3:])
            step = max(1, max(self.size) // PREVIEW_SIDE)
            preview = clean_image(image[..., ::step, ::step]) if runtime.previews else None
            runtime.report(done, total, preview)
        return Output(output, routing or self.selection(None, NO_EDIT))

    def _output_size(self) -> Size:
        request = self.request
        if self.source:
            height, width = own = self.source.image.shape[2], self.source.image.shape[3]
            if self.source.mask is None or request.size(own) == own:
                return request.size(own)
            logger.warning(
                "width and height are ignored: with a mask, the output has the source's size, "
                "%dx%d. Resize the source first, or set them to 0.",
                *(width, height),
            )
            return own
        height, width = self.given[0].condition.image.shape[-2:] if self.given else (1, 1)
        if request.width or request.height:
            return request.size((height, width))
        return Frame((height, width), self.backbone.canvas_for((height, width))).inner

    def texts(self, request: Request) -> Texts:
        """Return the features of a prompt and of what guidance moves away from."""
        text = self.backbone.encode_prompt(request.prompt, self.runtime)
        if request.negative.strip():
            return text, self.backbone.encode_prompt(request.negative, self.runtime)
        return text, self.backbone.transformer.unconditional(len(text))

    def tiles(self, index: int) -> Iterator[Tile]:
        """Yield the parts of one image that are generated."""
        if self.source:
            source = self.source.for_image(index)
            yield from source_tiles(source, self.size, self.backbone.canvas_for, self.scales)
        else:
            yield Tile(Frame(self.size, self.backbone.canvas_for(self.size)))

    def plan(self, index: int, frame: Frame) -> ControlPlan:
        """Return an image's control within a frame. It is made once for all that share it."""
        if (index, frame) not in self._plans:
            own = [Pairing(control, c.for_image(index)) for control, c in self.pairings]
            settings = self.conditions, frame, self.image_guidance, self.runtime
            self._plans[index, frame] = ControlPlan(self.backbone, own, *settings)
        return self._plans[index, frame]

    def prepare(self, index: int, tile: Tile) -> _Job:
        """Route and encode one tile's conditions, source and style."""
        backbone, runtime, frame = self.backbone, self.runtime, tile.frame
        quantiser = backbone.quantiser(frame.size)
        plan = latent = shift = None
        if self.pairings:
            shared = all(len(x) == 1 for _, condition in self.pairings for x in condition.batches)
            plan = self.plan(0 if shared else index, frame)
        if tile.placed is not None:
            latent = backbone.encode(tile.placed, runtime)
        if self.style:
            reference = resize(batch_entry(self.style.image, index), frame.canvas)
            shift = self.style.shift(quantiser, backbone.encode(reference, runtime))
        return _Job(index, tile, quantiser, plan, latent, shift)

    def sparsity(self, job: _Job, edit: Edit) -> Sparsity:
        """Return which tokens run. Forced scales are whole, as are all under an exact preset."""
        shares = self.preset.shares(self.scales)[: len(self.text_guidance)]
        shares = [1 if scale < edit.forced else share for scale, share in enumerate(shares)]
        edges = job.plan.edges() if job.plan and job.plan.controls and min(shares) < 1 else None
        return Sparsity(job.quantiser, shares, self.runtime.device, edges, edit.gate)

    def predictor(
        self, job: _Job, texts: Texts, streams: int = 1, sparsity: Sparsity | None = None
    ) -> ScalePredictor:
        """Load the transformer, and prepare its guidance branches."""
        transformer, schedule = self.backbone.transformer, job.quantiser.schedule
        plan = job.plan if job.plan and job.plan.controls else None
        image_guidance = self.image_guidance if plan else [1.0] * len(self.image_guidance)
        branches = guidance_branches(*texts, self.text_guidance, image_guidance)
        branches = [branch for branch in branches for _ in range(streams)]
        sizes = sparsity.sizes if sparsity else schedule.sizes[: len(image_guidance)]
        placement = place(transformer, schedule, sizes, branches, plan, self.runtime)
        return ScalePredictor(
            transformer, job.quantiser, branches, self.runtime.device, *placement, streams, sparsity
        )

    def confidence(
        self, job: _Job, texts: Texts, source: Sequence[Quantised], stop: int
    ) -> dict[int, Tensor]:
        """Return a prompt's probabilities of the source's bits, at the free scales up to `stop`."""
        predictor, forced = self.predictor(job, texts), int(job.tile.forced)
        earlier = [source[max(scale - 1, 0)].accumulated for scale in range(predictor.scales)]
        if free := range(forced, min(stop, predictor.scales)):
            predictor.force(earlier[:forced])
        return {
            i: agreement(job.quantiser, i, predictor.logits(i, earlier[i]), source[i].bits)
            for i in free
        }

    def edit(self, job: _Job, texts: Texts, source_texts: Texts | None) -> Edit:
        """Work out what the source decides."""
        if self.source is None or job.source_latent is None:
            return NO_EDIT
        quantiser, device, forced = job.quantiser, self.runtime.device, int(job.tile.forced)
        quantised = quantiser.quantise(job.source_latent)
        scales = [Quantised(bits.to(device), total.to(device)) for bits, total in quantised]
        gate = job.tile.gate(quantiser.grid())
        gate = None if gate is None else gate.to(device)
        edit = Edit([scale.bits for scale in scales], forced, job.tile.forced - forced, gate)
        if job.tile.is_padding and gate is not None:
            return replace(edit, depth=depth_into(gate))
        if source_texts is None or not job.tile.is_prompt_edit:
            return edit
        if not (before := self.confidence(job, source_texts, scales, self.scales)):
            return edit
        stop = max(round(LOCATING_SHARE * self.scales), forced + 1)
        drops = [before[i] - x for i, x in self.confidence(job, texts, scales, stop).items()]
        located = disagreement(quantiser, drops, self.source.prompt_strength)
        margin = keep_margin(drops, self.source.prompt_strength)
        gate = located if gate is None else gate * located
        return replace(edit, gate=gate, confidence=before, margin=margin)

    def latents(self, job: _Job, texts: Texts, edit: Edit) -> Iterator[Tensor]:
        """Yield one tile's latent after each scale."""
        predictor = self.predictor(job, texts, 2 if job.style else 1, self.sparsity(job, edit))
        channels, seed = self.backbone.vae.config.channels, (self.request.seed + job.number) % SEEDS
        top_p = self.request.top_p
        return sample(predictor, channels, self.temperatures, top_p, seed, edit, job.style)

    def background(self) -> Tensor:
        """Return the images that tiles are stitched into: any source, at the output's size."""
        if (source := self.source) is None:
            return torch.empty(self.count, 3, *self.size)
        image, alpha = resize(crop_to_shape(source.image, self.size), self.size), source.alpha
        # Files and ComfyUI hold channels last, so a large source is not reordered in or out. NumPy
        # asks the system for huge pages, which makes the copy several times faster.
        shape = (self.count, *self.size, 3 if alpha is None else 4)
        output = torch.from_numpy(np.empty(shape, image.numpy().dtype)).movedim(-1, 1)
        output[:, :3] = image
        if alpha is not None:
            output[:, 3:] = resize_mask(crop_to_shape(alpha, self.size), self.size)
        return output

    def finish(self, job: _Job, latent: Tensor, image: Tensor) -> None:
        """Decode a tile's latent into its image."""
        decode = partial(self.backbone.decode, runtime=self.runtime)
        tile, generated, reconstructed = job.tile, decode(latent), None
        if tile.detail and job.source_latent is not None:
            *_, unedited = job.quantiser.quantise(job.source_latent)
            reconstructed = decode(unedited.accumulated)
            if tile.is_prompt_edit:
                tile = tile.within(changed_cells(latent.cpu(), unedited.accumulated))
        if not tile.stitch(image, generated, reconstructed, self.backbone.vae.config.stride):
            logger.warning(
                "The prompt edit changed nothing. Let the prompt differ more from the source "
                "prompt, or raise prompt_strength."
            )

    def selection(self, job: _Job | None, edit: Edit) -> Selection:
        """Return what decided each token of a tile. With none, the source is kept whole."""
        quantiser = job.quantiser if job else self.backbone.quantiser(self.size)
        edit = edit if job else Edit(forced=self.scales)
        canvas, plan = self.backbone.canvas(quantiser), job.plan if job else None
        selection = scale_selection(quantiser, canvas, plan, edit, len(self.text_guidance))
        if job and len(self.given) > len(self.pairings):
            hints = [c.for_image(job.number).fitted(job.tile.frame) for _, c in self.given]
            return replace(selection, hints=hints)
        return selection
