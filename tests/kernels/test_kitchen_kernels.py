"""comfy-kitchen's torch back end stands for its CUDA one, whose conditions are checked here."""

import comfy_kitchen
import pytest
import torch

from kernel_cases import errors, kernel_cases
from ponderweaver.kernels import fused
from ponderweaver.kernels.rotary import attention_inputs


@pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")
def test_kernels_match_their_definitions():
    found = errors("kitchen", "cpu", (torch.float16, torch.bfloat16))
    assert len(found) == 8
    assert {name: error for name, error in found.items() if not error <= 1} == {}


@torch.no_grad()
def test_the_cuda_kernel_accepts_the_released_layouts(monkeypatch):
    from comfy_kitchen.backends import cuda

    seen = []

    def validate(q, k, freqs_cis, q_scale, *_):
        given = {"q": q, "k": k, "freqs_cis": freqs_cis, "q_scale": q_scale}
        seen.append(cuda._validate_cuda_rms_rope(given).success)

    monkeypatch.setattr(comfy_kitchen, "rms_rope_", validate)
    monkeypatch.setattr(cuda, "_C", type("Extension", (), {"rms_rope": None}))
    shapes = [(2, 1, 16, 128), (2, 9, 16, 128), (1, 28, 28, 128)]
    for _, function, arguments in kernel_cases(torch.bfloat16, "cpu", shapes, []):
        if function is attention_inputs:
            function.kernel("kitchen")(*arguments)
    assert seen == [True] * 3


def test_it_is_used_only_where_it_has_gpu_kernels(monkeypatch):
    def usable(dtype=torch.bfloat16, name="cuda", **changes):
        state = {"available": True, "disabled": False, "capabilities": ["rms_rope_"], **changes}
        monkeypatch.setattr(comfy_kitchen, "list_backends", lambda: {name: state})
        return fused.has_kitchen(dtype)

    assert usable() and usable(name="hip")
    assert not usable(torch.float32) and not usable(name="eager")
    assert not usable(disabled=True) and not usable(available=False) and not usable(capabilities=[])
