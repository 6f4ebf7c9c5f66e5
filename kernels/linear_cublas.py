"""`linear` through cuBLASLt's epilogue, as in the fast path of torch's own transformer layers."""

import torch
from torch import Tensor


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """See `linear.linear_gelu`. Only on CUDA is this GELU the tanh form."""
    rows = torch._addmm_activation(bias, x.flatten(0, -2), weight.T, use_gelu=True)
    return rows.unflatten(0, x.shape[:-1])
