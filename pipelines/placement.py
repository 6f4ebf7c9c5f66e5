"""Where the transformer, its KV cache and the conditions' keys and values lie during sampling."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from ..models.infinity.schedule import Schedule
from ..models.infinity.transformer import BlockHooks, Infinity
from ..models.loading import weight_bytes
from .condition_cache import ConditionKV
from .control_plan import ControlPlan
from .guidance import Branch
from .kv_cache import working_bytes
from .runtime import Runtime


class Placement(NamedTuple):
    """Any Reference Attention, ready to run, and whether the KV cache must live in RAM."""

    hooks: BlockHooks | None
    offloaded: bool


def place(
    transformer: Infinity,
    schedule: Schedule,
    sizes: Sequence[int],
    branches: Sequence[Branch],
    plan: ControlPlan | None,
    runtime: Runtime,
) -> Placement:
    """Load all that sampling needs, for scales that run `sizes` tokens each.

    If everything fits, the conditions' keys and values stay on the device for the next run. If the
    working memory alone does not, they and the KV cache are offloaded.
    """
    encoded, device = plan.encoded(branches) if plan else {}, runtime.device
    models = [transformer, *{x.adapter for x in encoded.values()}]
    blocks = sum(x.adapter.config.blocks for x in encoded.values())
    needed = partial(working_bytes, transformer, schedule, sizes, branches, blocks)
    offloaded = needed(offloaded=False) > runtime.room(models)
    all_fit = not offloaded and needed(offloaded=False) + weight_bytes(models) <= runtime.room([])

    def load(conditions: Iterable[ConditionKV | None]) -> None:
        staying = list({x for x in conditions if x and all_fit})
        runtime.load([*models, *staying], needed(offloaded=offloaded) - weight_bytes(staying))

    earlier = [x.kept() for x in encoded.values()]
    load(earlier)
    if plan is None:
        return Placement(None, offloaded)
    found = {name: x.kv(device, device if all_fit else "cpu") for name, x in encoded.items()}
    if all_fit and None in earlier:
        load(found.values())
    home = "cpu" if offloaded else device
    kv_caches = {name: [kv.to(home) for kv in x.blocks] for name, x in found.items()}
    return Placement(plan.hooks(branches, kv_caches, device), offloaded)
