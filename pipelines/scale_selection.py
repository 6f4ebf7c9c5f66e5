"""What decided each token of an Infinity image, scale by scale."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..conditions.selection_sheet import SOURCE, Selection
from ..models.infinity.quantiser import Quantiser
from .control_plan import ControlPlan
from .editing import Edit


def scale_selection(
    quantiser: Quantiser, canvas: tuple[int, int], plan: ControlPlan | None, edit: Edit, ran: int
) -> Selection:
    """Return the selection of a run that skipped all but its first `ran` scales."""
    has_source = bool(edit.forced) or edit.gate is not None
    kinds = [*(plan.kinds if plan else ()), *[SOURCE] * has_source]
    gate = torch.ones(1, 1, 1, 1) if edit.gate is None else edit.gate.cpu()
    shares: dict[str, Tensor | None] = {}
    for scale, grid in enumerate(quantiser.schedule.grids):
        free = F.adaptive_avg_pool2d(gate, grid)[0] * (scale >= edit.forced)
        parts = [plan.shares[scale][:, 0] * free * (scale < ran)] if plan else []
        parts += [1 - free] * has_source
        label = f"scale {scale + 1}" if scale < ran else f"{scale + 1}: skipped"
        shares[label] = torch.cat(parts) if parts else None
    title = f"Selection by scale, policy {plan.policy}" if plan else "Selection by scale"
    return Selection(title, canvas, kinds, shares, plan.hints if plan else ())
