"""Conditions' keys and values, computed once for a map and kept between runs."""

import weakref
from collections.abc import Hashable
from typing import NamedTuple

import psutil
import torch
from cachetools import LRUCache, cached
from torch import Tensor, nn

from ..conditions.sets import MAX_CONDITIONS
from ..files.images import digest
from ..models.infinity.quantiser import Quantiser
from ..models.infinity.scale_range import KVCache
from ..models.loading import weight_bytes
from ..models.scaleweaver.adapter import Adapter
from .backbone import Backbone

CACHE_BYTES, CACHE_ENTRIES = psutil.virtual_memory().total // 4, 2 * MAX_CONDITIONS

_caches = weakref.WeakKeyDictionary[Backbone, LRUCache]()


class ConditionKV(nn.Module):
    """A map's KV cache in each block. A runtime keeps it on the GPU, or offloads it, as a model."""

    def __init__(self, blocks: list[KVCache]) -> None:
        super().__init__()
        self.blocks = nn.ParameterList(nn.Parameter(kv, requires_grad=False) for kv in blocks)


class EncodedCondition(NamedTuple):
    """A map's latent, for an adapter to read over the first `scales` scales."""

    backbone: Backbone
    adapter: Adapter
    quantiser: Quantiser
    scales: int
    latent: Tensor

    def key(self) -> Hashable:
        """Return what tells it from another in its backbone's cache."""
        return weakref.ref(self.adapter), self.quantiser, self.scales, digest(self.latent)

    def kept(self) -> ConditionKV | None:
        """Return the keys and values that an earlier run has left."""
        return _cache(self.backbone).get(self.key())

    def kv(self, device: torch.device, home: torch.device | str) -> ConditionKV:
        """Return its keys and values. New ones are computed on `device`, and moved to `home`."""
        transformer, quantiser = self.backbone.transformer, self.quantiser

        def compute() -> ConditionKV:
            span = transformer.span(quantiser.schedule, range(self.scales), device)
            tokens = quantiser.condition_tokens(self.latent).to(device)
            stream = self.adapter.stream(transformer)
            return ConditionKV([kv.to(home) for kv in stream(transformer, tokens, span)])

        return cached(_cache(self.backbone), self.key)(compute)()


def _cache(backbone: Backbone) -> LRUCache:
    def size(entry: ConditionKV) -> int:
        """Return an entry's bytes, or more if the cache would grow past its entry limit."""
        return max(weight_bytes([entry]), CACHE_BYTES // CACHE_ENTRIES)

    return _caches.setdefault(backbone, LRUCache(CACHE_BYTES, size))
