"""On a CPU, torch's fused GELU is the exact one. That is the tanh form to within 16 bits."""

import torch

from kernel_cases import errors


def test_kernels_match_their_definitions():
    found = errors("cublas", "cpu", (torch.float16, torch.bfloat16))
    assert len(found) == 8
    assert {name: error for name, error in found.items() if not error <= 1} == {}
