"""The demo pipeline, and the latents that its VAE decodes."""

import pytest

from ponderweaver import InfinityPipeline


@pytest.fixture(scope="module")
def model(demo_backbone):
    return InfinityPipeline(demo_backbone)


@pytest.fixture
def decoded(demo_backbone, monkeypatch):
    latents, decode = [], demo_backbone.vae.decode
    monkeypatch.setattr(demo_backbone.vae, "decode", lambda x: latents.append(x) or decode(x))
    return latents
