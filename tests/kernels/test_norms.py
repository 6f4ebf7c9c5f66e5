import torch

from ponderweaver.kernels.norms import group_norm_silu


@torch.no_grad()
def test_group_norm_keeps_its_digits_on_a_large_image():
    x = (3 + torch.randn(1, 8, 500, 512)).contiguous(memory_format=torch.channels_last)
    weight, bias = torch.randn(2, 8)
    expected = group_norm_silu(x.double(), weight, bias, 2)
    assert (group_norm_silu(x, weight, bias, 2) - expected).abs().max() < 1e-5
