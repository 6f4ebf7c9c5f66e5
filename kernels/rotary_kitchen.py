"""`rotary` through comfy-kitchen, which needs no Triton. It has its definition's arguments."""

import comfy_kitchen
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .rotary import MIN_LENGTH, split_qkv

_constants = WeakTensorKeyDictionary()


def _matrices_and_weight(freqs_cis: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rotations as 2x2 matrices, and the RMSNorm weight that gives unit length."""
    if freqs_cis not in _constants:
        (cos, sin), size = freqs_cis.unbind(-1), 2 * freqs_cis.shape[1]
        matrices = torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))
        _constants[freqs_cis] = matrices[None, :, None], freqs_cis.new_full((size,), size**-0.5)
    return _constants[freqs_cis]


def attention_inputs(
    qkv: Tensor, bias: Tensor, gain: Tensor, freqs_cis: Tensor, kv: Tensor
) -> Tensor:
    """See `rotary.attention_inputs`."""
    parts = split_qkv(qkv, kv.shape[2])
    query = parts[0].add_(bias[0])
    # It works in place on a packed projection only with tokens before heads.
    both = parts[:2].transpose(2, 3)
    comfy_kitchen.rms_rope_(*both, *_matrices_and_weight(freqs_cis), None, MIN_LENGTH**2)
    torch.addcmul(bias[1:], parts[1:], gain[1:], out=kv)
    return query
