import pytest
import torch

from ponderweaver.conditions.preprocess import fidelity
from server import WorkflowError
from sheets import colours, panels

SETTINGS = {"steps": 6, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "seed": 3}


class Pipeline:
    """The demo FLUX with canny, depth and pose of a scene that has a person in it."""

    def __init__(self, graph, **set_options):
        self.graph, self.flux = graph, graph.LoadDemoFlux()
        scene = graph.DrawDemoScene(scene=1)
        self.edges = graph.PreprocessCondition(image=scene, kind="canny")
        conditions = graph.MultiConditionPatchAdapter(image=self.edges, **set_options)
        for kind, image in (("depth", scene.out(1)), ("pose", scene.out(2))):
            conditions = graph.MultiConditionPatchAdapter(
                image=image, kind=kind, conditions=conditions
            )
        self.control = {
            "control_net": graph.LoadPonderControlNet(control_net="demo"),
            "conditions": conditions,
        }
        prompt = graph.CLIPTextEncode(clip=self.flux.out(1), text=scene.out(4))
        latent = graph.PonderEmptyLatent(**self.control)
        self.sampling = SETTINGS | {"positive": prompt, "latent_image": latent}

    def decoded(self, sampler):
        return self.graph.VAEDecode(samples=sampler, vae=self.flux.out(2))

    def ponder(self, **changes):
        sampler = self.graph.PonderSampler(
            model=self.flux, **self.control | self.sampling | changes
        )
        return self.decoded(sampler), sampler.out(1)

    def stock(self, model):
        negative = self.sampling["positive"]
        return self.decoded(self.graph.KSampler(model=model, negative=negative, **self.sampling))


def test_both_routes_agree_and_follow_the_conditions(graph, show):
    flow = Pipeline(graph)
    patched = graph.ApplyPonderControl(model=flow.flux, **flow.control)
    hint, image, maps, by_patch = show(flow.edges, *flow.ponder(), flow.stock(patched))
    assert torch.equal(image, by_patch)
    assert len(maps := panels(maps)) == 6 and colours(maps) == {(1, 0, 0), (0, 1, 0), (0, 0, 1)}
    plain, bypassed = show(flow.stock(flow.flux), flow.ponder(strength=0)[0])
    assert torch.equal(plain, bypassed)
    assert fidelity("canny", image, hint).scores > 2 * fidelity("canny", plain, hint).scores


def test_start_and_end_limit_the_steps(graph, show):
    maps = panels(show(Pipeline(graph).ponder(start=0.25, end=0.75)[1]))
    assert [bool(step.any()) for step in maps] == [False, False, True, True, True, False]


def test_an_earlier_nodes_policy_and_range_hold_for_the_set(graph, show):
    maps = panels(show(Pipeline(graph, policy="first", end=0.4).ponder()[1]))
    assert colours(maps[:3]) == {(1, 0, 0)} and colours(maps[3:]) == {(0, 1, 0)}


@pytest.mark.parametrize("policy", ["learned", "content", "blend"])
def test_cfg_batches_and_odd_sizes(graph, show, policy):
    flow = Pipeline(graph, policy=policy, patch_size="4")
    latent = graph.EmptyLatentImage(width=136, height=104, batch_size=2)
    assert show(flow.ponder(cfg=2.0, latent_image=latent)[0]).shape == (2, 3, 104, 136)


def test_a_noise_mask_keeps_the_latent_outside_it(graph, show):
    flow = Pipeline(graph)
    encoded = graph.VAEEncode(pixels=graph.DrawDemoScene(scene=3), vae=flow.flux.out(2))
    masked = graph.SetLatentNoiseMask(samples=encoded, mask=graph.SolidMask(value=0))
    kept, source = show(flow.ponder(latent_image=masked)[0], flow.decoded(encoded))
    torch.testing.assert_close(kept, source, atol=1.5 / 255, rtol=0)


def test_hed_is_a_name_for_soft_edge(graph, show):
    hed, soft_edge = show(
        *(Pipeline(graph, kind=x).ponder(steps=1)[0] for x in ("hed", "soft_edge"))
    )
    assert torch.equal(hed, soft_edge)
    scene = graph.DrawDemoScene()
    maps = (graph.PreprocessCondition(image=scene, kind=x) for x in ("hed", "soft_edge"))
    assert torch.equal(*show(*maps))


def test_a_kind_that_the_net_lacks_is_named(graph, show):
    with pytest.raises(WorkflowError, match="and not blur"):
        show(Pipeline(graph, kind="blur").ponder()[0])
