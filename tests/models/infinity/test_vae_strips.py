import math

import pytest
import torch

from instruments import on_meta
from memory import RecordingRuntime
from ponderweaver.models.infinity.loading import load_vae
from ponderweaver.pipelines.backbone import Backbone
from weights import key_list, meta_checkpoint, model_keys, synthetic_checkpoint


@pytest.mark.parametrize("rows", [1, 3, 19])
def test_strips_give_the_whole_images_result(rows):
    vae = load_vae(synthetic_checkpoint(model_keys("tiny_vae_d14")))
    height, width = rows * vae.config.stride, 2 * vae.config.stride
    # The ramp gives each strip statistics of its own.
    images = torch.rand(2, 3, height, width) * torch.linspace(0, 1, height)[:, None]
    latent = vae.encode(images)
    torch.testing.assert_close(vae.encode(images, in_strips=True), latent, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        vae.decode(latent, in_strips=True), vae.decode(latent), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(("room", "most"), [(math.inf, 2.8e9), (2e9, 1.5e9)])
def test_a_float32_vae_at_1024_px_keeps_to_its_plan(room, most):
    vae = load_vae(meta_checkpoint(key_list("keys_vae_d32")))
    backbone = Backbone(None, vae, None, "1M", 1)
    with on_meta() as meta:
        gpu = RecordingRuntime(meta, room)
        backbone.decode(backbone.encode(torch.zeros(1, 3, 1024, 1024), gpu), gpu)
        gpu.close()
    assert len(gpu.stages) == 2
    for stage in gpu.stages:
        assert 0.6 * stage["planned"] < stage["working"] < min(stage["planned"], most)
        assert stage["planned"] < room
