"""The host's layers and attention back ends, which a CPU server would otherwise never use."""

import functools

import pytest
import torch

import infinity_cases
from ponderweaver.models.host import Host
from ponderweaver.models.infinity.loading import load_transformer
from weights import CASES

pytestmark = pytest.mark.usefixtures("comfyui")


@pytest.mark.parametrize("name", ["pytorch", "basic", "split", "sub_quad", "sage"])
def test_parity_holds_with_the_hosts_layers_and_attention(name, monkeypatch):
    from comfy.ldm.modules import attention

    from ponderweaver.nodes.runtime import HOST, host_attention

    monkeypatch.setattr(attention, "optimized_attention", getattr(attention, f"attention_{name}"))
    host = Host(HOST.linear, HOST.conv, host_attention)
    monkeypatch.setattr(
        infinity_cases, "load_transformer", functools.partial(load_transformer, host=host)
    )
    # The prompts differ in length, so this case needs a mask.
    case = infinity_cases.InfinityCase(CASES / "infinity", "a_tall_negative")
    bound = case.case["outputs"]["logits"]["atol"]
    torch.testing.assert_close(
        case.outputs()["logits"], case.expected["logits"], atol=bound, rtol=0
    )


def test_layers_that_start_without_weights_load_whole(monkeypatch):
    memory = pytest.importorskip("comfy.memory_management", reason="this host has no dynamic VRAM")
    from ponderweaver.nodes.runtime import HOST
    from tiny import tiny_transformer
    from weights import model_keys, synthetic_checkpoint

    monkeypatch.setattr(memory, "aimdo_enabled", True)
    assert HOST.linear(2, 2).weight is None
    loaded = load_transformer(synthetic_checkpoint(model_keys("tiny_2b")), host=HOST)
    torch.testing.assert_close(loaded.state_dict(), tiny_transformer().state_dict())
