"""From a prompt, conditions and a source to pictures, on Infinity."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.pictures import Frame, Size
from .conditions import ConditionSet, picture_count
from .infinity.backbone import Backbone, rough_picture
from .infinity.cache import working_bytes
from .infinity.editing import NO_EDIT, Edit, agreement
from .infinity.guidance import guidance_branches, per_scale
from .infinity.sampling import ScalePredictor, sample
from .infinity.source import Source, composite, latent_gate
from .infinity.speed import SPEEDS
from .request import SEEDS, Request, check_output
from .routing import selection_map
from .runtime import Runtime
from .scaleweaver.control import Control, Pairing, pair_conditions
from .scaleweaver.plan import ControlPlan

NO_CONDITIONS = ConditionSet()
MAP_SHRINK = 4


@dataclass(frozen=True)
class VARModel:
    """A backbone and what steers it. Derive one with `dataclasses.replace`; none ever changes."""

    backbone: Backbone
    controls: tuple[Control, ...] = ()
    source: Source | None = None


class Generated(NamedTuple):
    """(batch, 3, height, width) pictures, and the first picture's selection map at each scale."""

    pictures: Tensor
    selection: Tensor


class _Picture(NamedTuple):
    seed: int
    plan: ControlPlan | None
    source: Source | None
    source_latent: Tensor | None


def _output_size(model: VARModel, request: Request, pairings: list[Pairing]) -> Size:
    if model.source:
        height, width = model.source.picture.shape[-2:]
        return request.size((height, width)) if model.source.mask is None else (height, width)
    height, width = pairings[0].condition.image.shape[-2:] if pairings else (1, 1)
    if request.width or request.height:
        return request.size((height, width))
    canvas = model.backbone.canvas(model.backbone.quantiser((height, width)))
    return Frame((height, width), canvas).inner


class _Run:
    """One request. Each model does its work for the whole batch before the next is loaded."""

    def __init__(
        self, model: VARModel, request: Request, conditions: ConditionSet, runtime: Runtime
    ) -> None:
        self.model, self.backbone = model, model.backbone
        self.request, self.conditions, self.runtime = request, conditions, runtime
        self.pairings = pair_conditions(model.controls, conditions)
        batches = [batch for _, condition in self.pairings for batch in condition.batches]
        batches += model.source.batches if model.source else []
        self.count = picture_count(batches, request.batch)
        size = _output_size(model, request, self.pairings)
        check_output(size, self.count)

        self.quantiser = self.backbone.quantiser(size)
        self.frame = Frame(size, self.backbone.canvas(self.quantiser))
        self.scales = len(self.quantiser.schedule)
        self.text_guidance, self.image_guidance = SPEEDS[request.speed].apply(
            per_scale(request.text_guidance, self.scales, "text_guidance"),
            per_scale(request.image_guidance, self.scales, "image_guidance"),
        )
        self.temperatures = per_scale(request.temperature, self.scales, "temperature")

    def texts(self, prompt: str) -> tuple[Tensor, Tensor]:
        """Return the features of a prompt and of what guidance moves away from."""
        text = self.backbone.features(prompt, self.runtime)
        if self.request.negative.strip():
            return text, self.backbone.features(self.request.negative, self.runtime)
        return text, self.backbone.transformer.unconditional(len(text))

    def prepare(self, index: int) -> _Picture:
        """Route and encode one picture's conditions and source."""
        plan = source = latent = None
        if self.pairings:
            own = [Pairing(control, c.for_picture(index)) for control, c in self.pairings]
            with_black = any(gamma != 1 for gamma in self.image_guidance)
            plan = ControlPlan(
                self.backbone, own, self.conditions, self.frame, with_black, self.runtime
            )
        if self.model.source:
            source = self.model.source.for_picture(index)
            latent = self.backbone.encode(self.frame.place(source.picture), self.runtime)
        return _Picture((self.request.seed + index) % SEEDS, plan, source, latent)

    def predictor(self, texts: tuple[Tensor, Tensor], plan: ControlPlan | None) -> ScalePredictor:
        """Load the transformer, and prepare its guidance branches."""
        transformer, device = self.backbone.transformer, self.runtime.device
        if plan and not plan.controls:
            plan = None
        image_guidance = self.image_guidance if plan else [1.0] * len(self.image_guidance)
        branches = guidance_branches(*texts, self.text_guidance, image_guidance)
        adapters = {control.adapter for control in plan.controls.values()} if plan else set()
        extra = plan.memory_blocks() if plan else 0
        needed = partial(working_bytes, transformer, self.quantiser.schedule, branches, extra)
        modules = [transformer, *adapters]
        spilled = needed(spilled=False) > self.runtime.room(modules)
        self.runtime.load(modules, needed(spilled=spilled))
        steering = plan.steering(branches, device, spilled) if plan else None
        return ScalePredictor(transformer, self.quantiser, branches, device, steering, spilled)

    def edit(self, picture: _Picture, source_texts: tuple[Tensor, Tensor] | None) -> Edit:
        """Work out what the source decides."""
        if picture.source is None or picture.source_latent is None:
            return NO_EDIT
        quantiser, device, mask = self.quantiser, self.runtime.device, picture.source.mask
        scales = list(quantiser.quantise(picture.source_latent))
        bits = [scale.bits.to(device) for scale in scales]
        gate = None if mask is None else latent_gate(mask, self.frame, quantiser.grid()).to(device)
        forced = picture.source.forced_scales(self.scales)
        confidence: dict[int, Tensor] = {}
        if source_texts and forced < self.scales:
            predictor = self.predictor(source_texts, picture.plan)
            for scale in range(predictor.scales):
                earlier = scales[max(scale - 1, 0)].accumulated.to(device)
                if scale < forced:
                    predictor.advance(scale, earlier)
                else:
                    logits = predictor.logits(scale, earlier)
                    confidence[scale] = agreement(quantiser, scale, logits, bits[scale])
        return Edit(bits, forced, gate, confidence)

    def latents(
        self, picture: _Picture, texts: tuple[Tensor, Tensor], edit: Edit
    ) -> Iterator[Tensor]:
        """Yield one picture's latent after each scale."""
        predictor, channels = self.predictor(texts, picture.plan), self.backbone.vae.config.channels
        return sample(
            predictor, channels, self.temperatures, self.request.top_p, picture.seed, edit
        )

    def finish(self, picture: _Picture, latent: Tensor) -> Tensor:
        """Decode a latent to the size asked for."""
        drawn = self.frame.take(self.backbone.decode(latent, self.runtime))
        source = picture.source
        if source is None or source.mask is None:
            return drawn
        return composite(source.picture, drawn, source.mask, self.frame, self.quantiser.grid())

    def selection(self, plan: ControlPlan | None) -> Tensor:
        """Return a picture's selection maps, one per scale."""
        size = (self.frame.canvas[0] // MAP_SHRINK, self.frame.canvas[1] // MAP_SHRINK)
        if plan is None:
            return torch.zeros(self.scales, 3, *size)
        kinds = [condition.kind for _, condition in self.pairings]
        return torch.cat([selection_map(shares, kinds, size) for shares in plan.shares])


@torch.no_grad()
def generate(
    model: VARModel, request: Request, runtime: Runtime, conditions: ConditionSet = NO_CONDITIONS
) -> Generated:
    """Generate a batch, one picture at a time, so that each depends on its own seed alone."""
    run = _Run(model, request, conditions, runtime)
    texts = run.texts(request.prompt)
    described = model.source.prompt if model.source else ""
    source_texts = run.texts(described) if described.strip() else None
    pictures = [run.prepare(index) for index in range(run.count)]
    colours = model.backbone.preview_colours(runtime) if runtime.previews else None

    done, total, latents = 0, run.count * (run.scales + 1), []
    for picture in pictures:
        for latent in run.latents(picture, texts, run.edit(picture, source_texts)):
            done += 1
            runtime.report(done, total, None if colours is None else rough_picture(latent, colours))
        latents.append(latent)
    output = torch.empty(run.count, 3, *run.frame.size)
    for index, (picture, latent) in enumerate(zip(pictures, latents, strict=True)):
        output[index : index + 1] = run.finish(picture, latent)
        runtime.report(done + index + 1, total, output[index : index + 1])
    return Generated(output, run.selection(pictures[0].plan))
