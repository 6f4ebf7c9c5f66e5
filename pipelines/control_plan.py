"""One image's control: which token reads which condition, and the keys and values to read."""

from collections.abc import Mapping, Sequence
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from ..conditions.geometry import Frame
from ..conditions.maps import warn_of_empty_range
from ..conditions.routing import Moment, Router
from ..conditions.sets import ConditionSet, check_policy
from ..models.infinity.scale_range import KVCache
from ..models.scaleweaver.reference import Gates, Reference, ReferenceAttention
from .backbone import Backbone
from .condition_cache import EncodedCondition
from .control import Pairing
from .guidance import Branch
from .runtime import Runtime
from .sparsity import edge_tokens

# On the demo models, adding every reading up follows the conditions better than routing does.
DEFAULT_POLICY = "sum"


class ControlPlan:
    """Routes tokens to conditions, with scale in the role of time.

    `shares` holds, per scale, each condition's share of each token, and `gains` that times
    its strength. `image_guidance` has a value for each scale that runs.
    """

    def __init__(
        self,
        backbone: Backbone,
        pairings: Sequence[Pairing],
        settings: ConditionSet,
        frame: Frame,
        image_guidance: Sequence[float],
        runtime: Runtime,
    ) -> None:
        check_policy(settings)
        self.policy = policy = DEFAULT_POLICY if settings.policy == "auto" else settings.policy
        self.backbone = backbone
        self.quantiser = backbone.quantiser(frame.size)
        conditions = [condition for _, condition in pairings]
        router = Router(conditions, frame, settings.patch_size)
        self.kinds, self.hints = [condition.kind for condition in conditions], router.hints
        grids = self.quantiser.schedule.grids
        moments = [Moment.evenly(conditions, scale, len(grids)) for scale in range(len(grids))]
        self.shares = [
            router.shares(policy, grid, moment) for grid, moment in zip(grids, moments, strict=True)
        ]
        self.gains = [
            shares * router.strengths(moment)
            for shares, moment in zip(self.shares, moments, strict=True)
        ]
        router.warn_of_cropping()
        running, with_black = len(image_guidance), any(gamma != 1 for gamma in image_guidance)
        scale = f"scale of the model's {len(grids)}"
        scale += " that this speed runs" * (running < len(grids))
        for index, condition in enumerate(conditions):
            if not any(moment.active[index] for moment in moments[:running]):
                warn_of_empty_range(condition, scale)
        used = [index for index in router.order if any(s[index].any() for s in self.shares)]
        self.controls = {index: pairings[index].control for index in used}
        self.hints = router.hints
        self.latents = {index: backbone.encode(self.hints[index], runtime) for index in used}
        black = torch.zeros(1, 3, *frame.canvas)
        self.black = backbone.encode(black, runtime) if used and with_black else None

    def edges(self) -> list[Tensor]:
        """Return, per scale, which tokens lie on an edge of a condition that they read."""
        grids, used = self.quantiser.schedule.grids, list(self.controls)
        finest = torch.cat([edge_tokens(self.hints[index], grids[-1]) for index in used]).float()
        pairs = zip(grids, self.gains, strict=True)
        return [(F.adaptive_max_pool2d(finest, grid) * gain[used]).any(0) for grid, gain in pairs]

    def encoded(self, branches: Sequence[Branch]) -> dict[tuple[int, bool], EncodedCondition]:
        """Return what the branches read, by condition and by whether it is its map, or black."""
        shared = self.quantiser, branches[0].scales
        return {
            (index, seen): EncodedCondition(self.backbone, control.adapter, *shared, latent)
            for index, control in self.controls.items()
            for seen, latent in ((True, self.latents[index]), (False, self.black))
            if latent is not None and any(branch.conditioned == seen for branch in branches)
        }

    def hooks(
        self,
        branches: Sequence[Branch],
        kv_caches: Mapping[tuple[int, bool], Sequence[KVCache]],
        device: torch.device,
    ) -> ReferenceAttention:
        """Return the branches' Reference Attention, given the keys and values of `encoded`."""
        transformer = self.backbone.transformer
        runs = [(seen, len(list(x))) for seen, x in groupby(x.conditioned for x in branches)]
        references = []
        for index, control in self.controls.items():
            strengths = [control.strength * gain[index].reshape(-1, 1) for gain in self.gains]
            gates, adapter = Gates(strengths, device, transformer.dtype), control.adapter
            parts = [(count, kv_caches[index, seen]) for seen, count in runs]
            references.append(Reference(adapter.zero, parts, gates, adapter.config.aligned))
        return ReferenceAttention(transformer.attention, references)
