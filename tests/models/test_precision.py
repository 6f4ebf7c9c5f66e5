import pytest
import torch

from ponderweaver import InfinityPipeline
from ponderweaver.models import precision

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("native", "large", "expected"),
    [(True, True, torch.bfloat16), (True, False, torch.float32), (False, True, torch.float32)],
)
def test_auto_takes_bf16_for_a_large_model_on_a_cpu_that_has_it(
    native, large, expected, monkeypatch
):
    monkeypatch.setattr(precision, "cpu_has_bf16", lambda: native)
    if large:
        monkeypatch.setattr(precision, "LARGE_MODEL_BYTES", 1 << 20)
    assert InfinityPipeline.load("demo", device="cpu").backbone.transformer.dtype == expected
    assert precision.training_type(CPU) == torch.float32


@pytest.mark.parametrize("name", precision.EIGHT_BIT)
def test_a_mac_gets_16_bits_for_8(name):
    chosen = precision.Precision.named(name, torch.float32).on(torch.device("mps"))
    assert chosen.storage == torch.float16
