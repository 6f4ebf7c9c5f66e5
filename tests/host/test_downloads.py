"""Templates and download entries, on a server whose hub is on loopback."""

import contextlib
import re
import time

import pytest
import websocket

from hub import serving
from ponderweaver import demo
from ponderweaver.pipelines.releases import RELEASES, TEXT_ENCODER, VAE_BY_BITS
from server import WorkflowError, running
from workflows import as_prompt, example

CONTROL_NET = "pixelponder-fp32.bin"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    base = tmp_path_factory.mktemp("downloads")
    files = {CONTROL_NET: (demo.FOLDER / demo.CONTROL_NET).read_bytes()}
    with serving(files, base / "home") as hub, contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in hub.environment.items():
                patch.setenv(name, value)
            server = stack.enter_context(running(base))
        yield server, hub, server.get("/object_info").json()


def with_control_net(choice, infos):
    prompt = as_prompt(example("demo_pixelponder"), infos)
    (node,) = (k for k, x in prompt.items() if x["class_type"] == "LoadPonderControlNet")
    prompt[node]["inputs"]["control_net"] = choice
    return prompt


@pytest.mark.parametrize("name", ["infinity_2b", "pixelponder_flux"])
def test_a_template_lists_what_is_missing_and_downloads_nothing(name, host):
    server, hub, infos = host
    hub.fetched.clear()
    prompt, cause = as_prompt(example(name), infos), f"(?s){name}.*GB.*vae.*GB.*flan-t5-xl"
    if name == "pixelponder_flux":  # Its stock loaders would refuse first.
        (loader,) = (x for x in prompt.values() if x["class_type"] == "LoadPonderControlNet")
        prompt, cause = with_control_net(loader["inputs"]["control_net"], infos), "10.45 GB"
    with pytest.raises(WorkflowError, match=cause):
        server.run(prompt)
    assert not hub.fetched


def test_the_released_templates_note_names_every_file_size_and_folder(host):
    (note,) = (x for x in example("infinity_2b")["nodes"] if x["type"] == "MarkdownNote")
    text = note["widgets_values"][0]
    needed = {
        RELEASES[0].download: "infinity",
        VAE_BY_BITS[32]: "infinity",
        TEXT_ENCODER: "text_encoders",
    }
    for file, folder in needed.items():
        assert re.search(rf"{file.name}.*{file.size}\) in \*{folder}", text)
        assert (host[0].base / "models" / folder).is_dir()
    assert all(x.name in text and x.size in text for x in (RELEASES[1].download, VAE_BY_BITS[56]))


def test_a_download_entry_shows_its_progress_and_can_be_cancelled(host):
    server, hub, infos = host
    hub.faults[CONTROL_NET] = "stalled"
    with contextlib.closing(websocket.create_connection(f"ws://{server.address}/ws", 60)) as socket:
        job = server.queue(with_control_net(f"{CONTROL_NET} (download)", infos))
        while f"Downloading {CONTROL_NET}: 0.00 of " not in str(socket.recv()):
            assert not server.get(f"/history/{job}").json()
    while CONTROL_NET not in hub.fetched:
        assert not server.get(f"/history/{job}").json()
        time.sleep(0.05)
    server.post("/interrupt", {})
    with pytest.raises(WorkflowError, match="execution_interrupted"):
        server.wait(job, 10)
    assert hub.hung_up.wait(10)
    assert not (server.base / "models/pixelponder" / CONTROL_NET).exists()
