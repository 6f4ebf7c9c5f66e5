import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ponderweaver.kernels.attention import plain_attention, tiled_attention, torch_attention


@given(st.integers(1, 600), st.integers(1, 600))
def test_tiles_are_as_exact_as_the_fused_kernel_at_infinitys_largest_scores(queries, keys):
    shared = 4 * torch.randn(96)
    query, key = (F.normalize(shared + torch.randn(2, 2, n, 96), dim=-1) for n in (queries, keys))
    inputs = [x.bfloat16() for x in (100 * 96**0.5 * query, key, torch.randn(2, 2, keys, 96))]
    exact = torch_attention(*(x.float() for x in inputs))
    assert (tiled_attention(*inputs) - exact).norm() < 2**-7 * exact.norm()


def test_plain_attention_equals_torchs_under_a_mask():
    query, key, value = torch.randn(3, 2, 3, 5, 8)
    inputs = (query, key, value, torch.randn(2, 1, 1, 5))
    torch.testing.assert_close(plain_attention(*inputs), torch_attention(*inputs))
