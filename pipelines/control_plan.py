"""One image's control: which token reads which condition, and the keys and values to read."""

import weakref
from collections.abc import Iterable, Sequence
from itertools import groupby

import psutil
import torch
from cachetools import LRUCache, cached
from torch import Tensor

from ..conditions.geometry import Frame
from ..conditions.maps import warn_of_empty_range
from ..conditions.routing import Moment, Router
from ..conditions.sets import MAX_CONDITIONS, ConditionSet, check_policy
from ..files.images import digest
from ..models.infinity.scale_range import KVCache
from ..models.scaleweaver.adapter import Adapter
from ..models.scaleweaver.reference import Reference, ReferenceAttention
from .backbone import Backbone
from .control import Pairing
from .guidance import Branch
from .runtime import Runtime

# On the demo models, adding every reading up follows the conditions better than routing does.
DEFAULT_POLICY = "sum"
# Conditions' keys and values wait in RAM between runs, within these limits.
CACHE_BYTES, CACHE_ENTRIES = psutil.virtual_memory().total // 4, 2 * MAX_CONDITIONS

_caches = weakref.WeakKeyDictionary[Backbone, LRUCache]()


class ControlPlan:
    """Routes tokens to conditions, with scale in the role of time.

    `shares` holds, per scale, each condition's share of each token, and `gains` that times
    its strength.
    """

    def __init__(
        self,
        backbone: Backbone,
        pairings: Sequence[Pairing],
        settings: ConditionSet,
        frame: Frame,
        with_black: bool,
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
        for index, condition in enumerate(conditions):
            if not any(moment.active[index] for moment in moments):
                warn_of_empty_range(condition, f"scale of the model's {len(grids)}")
        used = [index for index in router.order if any(s[index].any() for s in self.shares)]
        self.controls = {index: pairings[index].control for index in used}
        self.latents = {index: backbone.encode(router.hints[index], runtime) for index in used}
        black = torch.zeros(1, 3, *frame.canvas)
        self.black = backbone.encode(black, runtime) if used and with_black else None

    def kv_blocks(self) -> int:
        """Return how many blocks' worth of condition keys and values it puts on the device."""
        blocks = sum(control.adapter.config.blocks for control in self.controls.values())
        return blocks if self.black is None else 2 * blocks

    def hooks(
        self, branches: Sequence[Branch], device: torch.device, offloaded: bool
    ) -> ReferenceAttention:
        """Return the Reference Attention for guidance branches that see the maps, or black."""
        transformer, scales = self.backbone.transformer, branches[0].scales
        conditioned = [branch.conditioned for branch in branches]
        home = "cpu" if offloaded else device
        runs = [(seen, len(list(group))) for seen, group in groupby(conditioned)]
        references = []
        for index, control in self.controls.items():
            latents = {True: self.latents[index], False: self.black}
            kv_caches = {
                seen: _moved(self._kv_caches(control.adapter, latent, scales, device), home)
                for seen, latent in latents.items()
                if latent is not None and seen in conditioned
            }
            gates = [
                (control.strength * shares[index].reshape(-1, 1)).to(device, transformer.dtype)
                if shares[index].any()
                else None
                for shares in self.gains
            ]
            parts = [(count, kv_caches[seen]) for seen, count in runs]
            adapter = control.adapter
            references.append(Reference(adapter.zero, parts, gates, adapter.config.aligned))
        return ReferenceAttention(transformer.attention, references)

    def _kv_caches(
        self, adapter: Adapter, latent: Tensor, scales: int, device: torch.device
    ) -> list[KVCache]:
        """Run the condition stream once per map. Between runs its result waits on the CPU."""
        transformer, quantiser = self.backbone.transformer, self.quantiser

        def compute() -> list[KVCache]:
            span = transformer.span(quantiser.schedule, range(scales), device)
            tokens = quantiser.condition_tokens(latent).to(device)
            return _moved(adapter.stream(transformer)(transformer, tokens, span), "cpu")

        key = (weakref.ref(adapter), quantiser, scales, digest(latent))
        cache = _caches.setdefault(self.backbone, LRUCache(CACHE_BYTES, _cache_bytes))
        return cached(cache, lambda: key)(compute)()


def _cache_bytes(kv_caches: list[KVCache]) -> int:
    """Return an entry's size, but no less than would let the cache grow past its entry limit."""
    return max(sum(x.nbytes for kv in kv_caches for x in kv), CACHE_BYTES // CACHE_ENTRIES)


def _moved(kv_caches: Iterable[KVCache], device: torch.device | str) -> list[KVCache]:
    return [KVCache(keys.to(device), values.to(device)) for keys, values in kv_caches]
