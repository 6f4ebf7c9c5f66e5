"""8-bit products, with outliers as large as those reported for Infinity's MLP."""

import sys

import pytest
import torch
import torch.nn.functional as F

from ponderweaver import InfinityPipeline
from ponderweaver.conditions import filters, measures
from ponderweaver.demo.scenes import FIRST_UNSEEN, draw_scene
from ponderweaver.models import int8
from ponderweaver.models.infinity.loading import load_transformer
from ponderweaver.models.precision import Precision
from weights import model_keys, synthetic_checkpoint

OUTLIER = 353
INT8 = Precision.named("int8", torch.float32)


def layer_for(weight, bias=None):
    layer = int8.Int8Linear(weight, bias)
    layer.weight.data = layer.quantise(weight)
    return layer


@pytest.mark.parametrize(("width", "outliers"), [(8192, 1), (8192, 8), (14336, 8)])
def test_outliers_do_not_drown_the_other_channels(width, outliers):
    weight, x = torch.randn(64, width), F.gelu(torch.randn(16, width))
    ordinary = F.linear(x, weight)
    # The weights ignore them, so the whole error is the other channels'.
    planted = torch.randperm(width)[:outliers]
    x[:, planted], weight[:, planted] = OUTLIER * x.abs().median(), 0
    expected = F.linear(x, weight)
    step = x.abs().amax(-1, keepdim=True) / 127
    rounded, ours = (
        (got - expected).norm() / ordinary.norm()
        for got in (F.linear((x / step).round() * step, weight), layer_for(weight)(x))
    )
    assert ours < 0.05 < rounded / 3


def test_the_activation_and_the_bias_are_applied():
    weight, bias, x = torch.randn(32, 192), 10 * torch.randn(32), torch.randn(2, 5, 192)
    expected = F.linear(F.gelu(x, approximate="tanh"), weight, bias)
    assert (layer_for(weight, bias)(x, "gelu_tanh") - expected).norm() < 0.02 * expected.norm()


def test_embeddings_modulation_and_the_head_are_spared():
    transformer = load_transformer(synthetic_checkpoint(model_keys("tiny_2b")), INT8)
    integer = {
        k.split(".", 2)[2] for k, x in transformer.state_dict().items() if x.dtype == torch.int8
    }
    assert integer == {f"{x}.weight" for x in ("sa.mat_qkv", "sa.proj", "ffn.fc1", "ffn.fc2")}


def test_an_adapter_steers_the_8_bit_demo():
    scene = draw_scene(FIRST_UNSEEN + 2)
    edges = filters.canny(scene.image)
    pipeline = InfinityPipeline.load("demo", precision="int8").with_adapter("canny", edges)
    assert measures.edge_f1(filters.canny(pipeline(scene.caption).tensors), edges) > 0.9


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "comfy_kitchen", None)
    int8.kitchen.cache_clear()
    with pytest.raises(ValueError, match="needs comfy-kitchen"):
        InfinityPipeline.load("demo", precision="int8")
