import json

import pytest
import torch
import websocket
from PIL import Image

from ponderweaver.conditions.preprocess import fidelity
from ponderweaver.training.data.demo_scenes import write_scenes
from server import WorkflowError
from workflows import Graph, as_prompt, example

# Not the number of images, so that the two progress bars can be told apart.
STEPS = 210
SIZES = {"batch_size": 4, "micro_batch": 4}


@pytest.fixture(scope="module")
def data(server):
    return write_scenes(server.base / "input" / "my images", range(200)).name


def test_a_folder_becomes_an_adapter_for_the_next_workflow(server, infos, graph, show, data):
    backbone = graph.LoadVARBackbone(transformer="demo")
    before = show(graph.ScaleWeaverSampler(model=backbone))
    job = Graph(infos)
    settings = SIZES | {"data": data, "name": "from node", "steps": STEPS, "learning_rate": 4e-3}
    trainer = job.TrainScaleWeaverAdapter(model=job.LoadVARBackbone(transformer="demo"), **settings)

    # Cancel on the way; the next sitting must go on from there.
    def sitting(cancel_at=None):
        socket = websocket.create_connection(f"ws://{server.address}/ws?clientId=x", timeout=300)
        queued, step = server.queue(job.prompt, client_id="x"), 0
        while step < (cancel_at or 1):
            if isinstance(message := socket.recv(), str) and '"progress"' in message:
                event = json.loads(message)["data"]
                step = event["value"] if event["max"] == STEPS else 0
        socket.close()
        if cancel_at:
            server.post("/interrupt", {})
        return queued, step

    follower = job.PreviewImage(images=trainer.out(1))
    assert server.wait(sitting(cancel_at=10)[0]).keys() == {trainer}
    # Cancel also stops a branch that does not follow the training.
    job.prompt[follower]["inputs"]["images"] = job.DrawDemoScene().out(0)
    with pytest.raises(WorkflowError, match="interrupted"):
        server.wait(sitting(cancel_at=20)[0])
    queued, first_step = sitting()
    assert first_step > 20
    assert server.images(server.wait(queued)[trainer]).shape == (1, 3, 288, 512)

    scene = graph.DrawDemoScene(scene=2)
    edges = graph.PreprocessCondition(image=scene)
    model = graph.ApplyReferenceAttention(
        model=backbone, adapter="from node.safetensors", image=edges
    )
    samplers = [
        graph.ScaleWeaverSampler(model=x, prompt=scene.out(4), batch_size=4)
        for x in (model, backbone)
    ]
    hint, with_it, without, after = show(
        edges, *samplers, graph.ScaleWeaverSampler(model=backbone, batch_size=2)
    )
    assert torch.equal(after[:1], before)
    assert (
        fidelity("canny", with_it, hint).scores.mean()
        > 2 * fidelity("canny", without, hint).scores.mean()
    )


def test_a_folder_becomes_a_control_net_for_the_next_workflow(server, infos, graph, data):
    job = Graph(infos)
    flux = job.LoadDemoFlux()
    settings = SIZES | {"data": data, "name": "net", "steps": 250, "learning_rate": 1e-3}
    job.TrainPonderControlNet(
        clip=flux.out(1), vae=flux.out(2), flux="demo", kinds="depth", **settings
    )
    server.run(job.prompt)

    flux, scene = graph.LoadDemoFlux(), graph.DrawDemoScene(scene=3)
    control = {
        "control_net": graph.LoadPonderControlNet(control_net="net.safetensors"),
        "conditions": graph.MultiConditionPatchAdapter(image=scene.out(1), kind="depth"),
    }
    prompt = graph.PonderTextEncode(clip=flux.out(1), text=scene.out(4))
    latent, scorers = graph.PonderEmptyLatent(**control, batch_size=4), []
    for strength in (0.8, 0):
        sampled = graph.PonderSampler(
            model=flux, positive=prompt, latent_image=latent, strength=strength, **control
        )
        image = graph.VAEDecode(samples=sampled, vae=flux.out(2))
        scorers.append(
            graph.ConditionFidelity(
                image=image, condition=scene.out(1), kind="depth", depth_model="demo"
            )
        )
    outputs = server.run(graph.prompt)
    with_it, without = (float(outputs[node]["text"][0].removeprefix("MSE ")) for node in scorers)
    assert with_it < 0.6 * without


@pytest.mark.parametrize(
    ("method", "loader", "widget"),
    [
        ("pixelponder", "LoadPonderControlNet", "control_net"),
        ("scaleweaver", "ApplyReferenceAttention", "adapter"),
    ],
)
def test_what_a_training_template_writes_runs_in_its_demo(server, infos, method, loader, widget):
    training = as_prompt(example(f"train_{method}"), infos)
    ((trainer, inputs),) = ((k, x["inputs"]) for k, x in training.items() if "data" in x["inputs"])
    folder = write_scenes(server.base / "input" / method, range(4))
    inputs |= {
        "data": folder.name,
        "depth_model": "demo",
        "steps": 1,
        "batch_size": 1,
        "micro_batch": 1,
    }
    socket = websocket.create_connection(f"ws://{server.address}/ws?clientId=t", timeout=120)
    job, file = server.queue(training, client_id="t"), f"{inputs['name']}.safetensors"
    sent = []
    while (
        '"execution_success"' not in (message := str(socket.recv()))
        and "execution_error" not in message
    ):
        sent.append(message)
    socket.close()
    assert trainer in server.wait(job)
    ending = next(
        i for i, x in enumerate(sent) if f"Finished at step 1. Wrote {method}/{file}" in x
    )
    assert any("JFIF" in x for x in sent[ending:]), "The final plot follows the last sample."

    demo = as_prompt(example(f"demo_{method}"), infos)
    next(x for x in demo.values() if x["class_type"] == loader)["inputs"][widget] = file
    assert server.run(demo)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"name": "../../outside"}, "may hold only"),
        ({"name": "C:\\x"}, "may hold only"),
        ({"data": ".."}, "not in|There is no"),
    ],
)
def test_a_shared_workflow_cannot_reach_outside_the_folders(server, graph, settings, cause):
    graph.TrainScaleWeaverAdapter(model=graph.LoadVARBackbone(transformer="demo"), **settings)
    with pytest.raises(WorkflowError, match=cause):
        server.run(graph.prompt)


def test_a_table_in_the_input_folder_cannot_name_a_file_outside_it(server, graph):
    Image.new("RGB", (64, 64)).save(server.base / "private.png")
    (server.base / "input/leak.csv").write_text("file_name,text\n../private.png,a secret\n")
    graph.TrainScaleWeaverAdapter(model=graph.LoadVARBackbone(transformer="demo"), data="leak.csv")
    with pytest.raises(WorkflowError, match="outside"):
        server.run(graph.prompt)
