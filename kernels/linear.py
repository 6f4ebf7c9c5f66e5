"""A linear layer and its activation, as one operation."""

import torch.nn.functional as F
from torch import Tensor

from .fused import Fused


@Fused
def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return the tanh form of GELU, of a linear layer's output."""
    return F.gelu(F.linear(x, weight, bias), approximate="tanh")
