import json
import os
import subprocess
import sys

import pytest
import torch

from kernel_cases import kernel_cases
from server import ROOT

triton = pytest.importorskip("triton")

POINTERS = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.float16: "*fp16"}


def test_kernels_match_their_definitions_in_the_interpreter():
    settings = {"TRITON_INTERPRET": "1", "PYTHONPATH": str(ROOT / "tests/support")}
    command = [sys.executable, "-P", "-m", "kernel_cases"]
    run = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    errors = json.loads(run.stdout)
    assert len(errors) == 60
    assert {name: error for name, error in errors.items() if not error <= 1} == {}


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_kernels_compile_at_the_released_widths(capability, dtype, monkeypatch):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    built = []

    def compile_instead(kernel, *arguments, **_):
        signature, constants = {}, {}
        for parameter, value in zip(kernel.params, arguments, strict=True):
            if parameter.is_constexpr or value is None:
                signature[parameter.name], constants[parameter.name] = "constexpr", value
            else:
                signature[parameter.name] = (
                    POINTERS[value.dtype] if torch.is_tensor(value) else "i32"
                )
        source = ASTSource(kernel, signature, constants)
        assert triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["cubin"]
        built.append(kernel.__name__)

    monkeypatch.setattr(triton.JITFunction, "run", compile_instead)
    shapes, images = [(2, 4, 16, 128), (2, 4, 28, 128)], [(1, 128, 8, 8, 32), (1, 512, 8, 8, 32)]
    for _, fused, arguments in kernel_cases(dtype, "cpu", shapes, images):
        if kernel := fused.kernel("triton"):
            kernel(*arguments)
    assert len(set(built)) == 4
