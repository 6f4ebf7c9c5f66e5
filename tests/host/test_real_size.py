"""The 2B at its real size, with random weights, at the 256 px budget."""

import shutil

import pytest
import torch

from ponderweaver.files.checkpoints import read_checkpoint
from ponderweaver.training.data.demo_scenes import write_scenes
from released_files import write_2b
from server import running
from workflows import Graph

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    base = tmp_path_factory.mktemp("real")
    write_2b(base / "models")
    write_scenes(base / "input/two", range(2))
    with running(base) as started:
        yield started
    shutil.rmtree(base)


def backbone(server):
    graph = Graph(server.get("/object_info").json())
    return graph, graph.LoadVARBackbone(
        transformer="infinity_2b_reg.pth (download)", budget="0.06M"
    )


def test_the_2b_goes_from_its_files_to_a_controlled_image(server):
    graph, model = backbone(server)
    edges = graph.PreprocessCondition(image=graph.DrawDemoScene())
    steered = graph.ApplyReferenceAttention(model=model, adapter="canny.safetensors", image=edges)
    previews = [
        graph.PreviewImage(images=graph.ScaleWeaverSampler(model=x)) for x in (steered, model)
    ]
    outputs = server.run(graph.prompt)
    controlled, plain = (server.images(outputs[node]) for node in previews)
    assert controlled.shape == (1, 3, 256, 256) and controlled.std() > 0.01
    assert not torch.equal(controlled, plain)


def test_the_2b_takes_a_training_step(server):
    graph, model = backbone(server)
    graph.TrainScaleWeaverAdapter(
        model=model, data="two", name="one step", steps=1, batch_size=1, low_memory=True
    )
    server.run(graph.prompt)
    tensors = read_checkpoint(server.base / "models/scaleweaver/one step.safetensors").tensors
    assert all(tensors[f"zero.{block}.weight"].abs().max() > 0 for block in range(16))
