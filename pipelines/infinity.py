"""The Infinity pipeline: what the Python API, the nodes and the command line all generate with."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .. import demo
from ..conditions.kinds import parse_kind, parse_kinds
from ..conditions.maps import load_map, load_mask, logger
from ..conditions.preprocess import make_condition
from ..conditions.sets import NO_CONDITIONS, ConditionSet, Preprocessor
from ..files.images import ImageLike, read_image
from ..files.paths import user_path
from ..models.precision import TYPES, Precision, best_type
from .arguments import check_images, checked, converted, requests_for
from .backbone import Backbone, BackboneFiles
from .control import Control
from .generation import Generation, Output
from .releases import AUTO, FileResolver, find_adapter
from .runtime import Runtime, choose_device
from .source import Source
from .source_images import read_source
from .style import Style

FILE_SETTINGS = ("vae", "text_encoder", "budget", "download")


def backbone_files(
    model: str | Path | BackboneFiles,
    vae: str | Path | None = None,
    text_encoder: str | Path | None = None,
    budget: str | None = AUTO,
    download: bool = False,
) -> BackboneFiles:
    """Return a model's files. Those not named are found beside it, or in ComfyUI's layout."""
    if isinstance(model, BackboneFiles):
        return model
    if not isinstance(model, str | Path):
        raise TypeError(f"The model must be 'demo' or a path, not {model!r:.60}.")
    path = demo.resolve(model, demo.TRANSFORMER)
    named = (None if x is None else user_path(x) for x in (vae, text_encoder))
    resolver = FileResolver.around(path.absolute().parent, download)
    return resolver.files(path, next(named), next(named), budget or AUTO)


@dataclass(frozen=True)
class InfinityPipeline:
    """Text-to-image on Infinity, with any adapters, a source image and a style.

    A pipeline never changes: each `with_` method returns a new one that shares the models.
    """

    backbone: Backbone
    controls: tuple[Control, ...] = ()
    source: Source | None = None
    runtime: Runtime = field(default_factory=Runtime)
    style: Style | None = None

    @classmethod
    def load(
        cls,
        model: str | Path | BackboneFiles,
        *,
        precision: str | torch.dtype | None = "auto",
        device: torch.device | str | None = None,
        **files: Any,
    ) -> "InfinityPipeline":
        """Load "demo", or a transformer's file. `files` are the settings of `backbone_files`."""
        if unknown := files.keys() - set(FILE_SETTINGS):
            raise TypeError(
                f"There is no setting {min(unknown)}. Use precision, device, vae, text_encoder, "
                "budget or download."
            )
        device = choose_device(device)
        name = next((x for x, dtype in TYPES.items() if dtype == precision), precision or "auto")
        found = backbone_files(model, **files)
        chosen = Precision.named(str(name), best_type(device, found.transformer_bytes)).on(device)
        return cls(Backbone.load(found, chosen), runtime=Runtime(device))

    def with_adapter(
        self,
        adapter: str | Path,
        image: ImageLike | None = None,
        *,
        kind: str = "",
        strength: float = Control.strength,
        start: float = Control.start,
        end: float = Control.end,
        mask: ImageLike | None = None,
        invert: str = "auto",
        preprocess: bool | Preprocessor = False,
    ) -> "InfinityPipeline":
        """Attach a ScaleWeaver adapter: a file, or the kind of one that lies near the model.

        `image` is its condition map; with none, it reads the condition set of the call. With
        `preprocess`, `image` is a photograph, and the map is made from it as in training. An
        adapter that has learnt several kinds needs the map's `kind`.
        """
        if not isinstance(adapter, str | Path):
            raise TypeError(f"The adapter must be a kind or a path, not {adapter!r:.60}.")
        check_images(image=[] if image is None else image, mask=[] if mask is None else mask)
        settings = checked(Control, {"strength": strength, "start": start, "end": end})
        kind = converted("kind", kind or "", str)
        if isinstance(adapter, str) and not Path(adapter).suffix and self.backbone.files:
            kind = parse_kind(adapter)
            adapter = find_adapter(kind, (), self.backbone.files.transformer)
        loaded = self.backbone.adapter(user_path(adapter))
        known, hint = loaded.config.kinds, None
        if kind.strip() or image is not None:
            kind, *others = parse_kinds(kind) if kind.strip() else known
            if others or kind not in known:
                raise ValueError(f"This adapter reads {', '.join(known)}. Set kind to one of them.")
        if image is not None:
            hint = load_map(kind, image, invert, bool(preprocess))
            if preprocess is True:
                preprocess = partial(make_condition, kind, settings=known[kind])
        make = preprocess if callable(preprocess) else None
        control = Control(
            loaded, hint, mask=load_mask(mask), preprocessor=make, kind=kind.strip(), **settings
        )
        return replace(self, controls=(*self.controls, control))

    def with_source(
        self, image: ImageLike, *, mask: ImageLike | None = None, **settings: Any
    ) -> "InfinityPipeline":
        """Start from an image: vary it, inpaint its `mask`, or edit what a `prompt` describes.

        `settings` are the fields of `Source`, such as `strength`, `prompt` and `feather`.
        """
        if self.source:
            raise ValueError("This model has a source image already, and can take only one.")
        check_images(image=image, mask=[] if mask is None else mask)
        pixels, painted, alpha = read_source(image, mask)
        source = Source(pixels, mask=painted, alpha=alpha, **checked(Source, settings))
        for setting, reason in source.ignored().items():
            logger.warning("The source's %s is ignored: %s.", setting, reason)
        return replace(self, source=source)

    def with_style(
        self, image: ImageLike, *, strength: float = Style.strength, keep_layout: bool = True
    ) -> "InfinityPipeline":
        """Take the colours and look of a reference image."""
        if self.style:
            raise ValueError("This model has a style reference already, and can take only one.")
        check_images(image=image)
        settings = checked(Style, {"strength": strength, "keep_layout": keep_layout})
        return replace(self, style=Style(read_image(image, "style reference"), **settings))

    def __call__(
        self,
        prompt: str | Sequence[str],
        *,
        conditions: ConditionSet | None = None,
        **settings: Any,
    ) -> Output:
        """Generate images. `settings` are the fields of `Request`, such as `seed` and `width`.

        A list of prompts gives `batch` images of each in turn.
        """
        if not isinstance(conditions := conditions or NO_CONDITIONS, ConditionSet):
            raise TypeError("conditions must be a ConditionSet([load_condition(...), ...]).")
        inputs = (self.controls, self.source, self.style, conditions)
        return Generation(
            self.backbone, *inputs, requests_for(prompt, settings), self.runtime
        ).run()
