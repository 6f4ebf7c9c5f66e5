"""The nodes and templates in ComfyUI's own page."""

import base64
import contextlib
import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from help_pages import own_nodes
from ponderweaver.training.data.demo_scenes import write_scenes
from server import ROOT
from user_images import write_drawing
from workflows import as_prompt, example, example_names

FIRST = "demo_scaleweaver"
SAVED = sorted((ROOT / "tests").glob("*/workflows/*.json"))
# Not far below this zoom, the page leaves out the nodes' text.
LEAST_ZOOM = 0.65
LOAD = "x => app.loadGraphData(x, true, true, 'test', {openSource: 'template'}).then(() => {})"
LOAD_PNG = """async data => {
    const bytes = Uint8Array.from(atob(data), c => c.charCodeAt(0));
    await app.handleFile(new File([bytes], "result.png", {type: "image/png"}));
}"""
HELPERS = """
    window.nodeOf = type => app.graph.nodes.find(node => node.type === type);
    window.widgetOf = (type, name) => nodeOf(type).widgets.find(widget => widget.name === name);
"""
LAYOUT = """() => ({
    zoom: app.canvas.ds.scale,
    boxes: app.graph.nodes.filter(node => !node.collapsed).map(node => [...node.pos, ...node.size]),
})"""

# The classic renderer shortens a title as it draws it.
CUT_TITLES = """() => {
    const context = app.canvas.ctx, drawn = new Set();
    context.fillText = text => drawn.add(text);
    app.canvas.draw(true, true);
    delete context.fillText;
    return app.graph.nodes.map(node => node.title).filter(title => !drawn.has(title));
}"""
NODES_2_BOXES = """nodes => nodes.map(node => node.getBoundingClientRect())
    .map(({x, y, width, height}) => [x, y, width, height])"""


@pytest.fixture(scope="module")
def page(server):
    server.post(
        "/api/settings",
        {"Comfy.TutorialCompleted": True, "Comfy.Workflow.ShowMissingModelsWarning": False},
    )
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1600, "height": 1000})
        page.set_default_timeout(60_000)
        expect.set_options(timeout=60_000)
        page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        page.add_init_script(HELPERS)
        page.goto(server.url)
        page.wait_for_function("!!window.LiteGraph?.registered_node_types.PonderSampler")
        page.wait_for_function("!!window.app?.extensionManager?.workflow.activeWorkflow")
        yield page
        browser.close()


def posted(page):
    """Return the prompt that the page would post."""
    prompt = page.evaluate("async () => (await app.graphToPrompt()).output")
    return {
        node: {"class_type": x.get("class_type"), "inputs": x["inputs"]}
        for node, x in prompt.items()
    }


def assert_posts(page, infos, workflow):
    """An older page fills an empty Load Image with any file."""
    found, wanted = posted(page), as_prompt(workflow, infos)
    empty = {node: x for node, x in wanted.items() if x["inputs"] == {"image": ""}}
    assert found | empty == wanted


def assert_apart(boxes, title_height=0):
    for index, (x, y, width, height) in enumerate(boxes):
        for left, top, wide, tall in boxes[:index]:
            in_line = -height - title_height < y - top < tall + title_height
            assert not (in_line and -width < x - left < wide), (x, y, left, top)


def is_older(infos):
    return "search_aliases" not in infos["LoadVARBackbone"]


def queue(page):
    """Press Run, and return the job's id."""
    with page.expect_response("**/api/prompt") as queued:
        page.get_by_test_id("queue-button").click(position={"x": 25, "y": 12})
    return queued.value.json()["prompt_id"]


def set_widgets(page, node, **values):
    for name, value in values.items():
        script = "([n, w, x]) => { widgetOf(n, w).value = x; widgetOf(n, w).callback?.(x) }"
        page.evaluate(script, [node, name, value])


def connect(page, source, slot, target, name):
    script = "([a, i, b, x]) => !!nodeOf(a).connect(i, nodeOf(b), nodeOf(b).findInputSlot(x))"
    assert page.evaluate(script, [source, slot, target, name])


def shown(page, node):
    """Return the names of the widgets that the classic renderer draws."""
    script = "x => nodeOf(x).widgets.filter(w => nodeOf(x).isWidgetVisible(w)).map(w => w.name)"
    return page.evaluate(script, node)


def node_id(prompt, kind):
    return next(node for node in prompt if prompt[node]["class_type"] == kind)


@contextlib.contextmanager
def nodes_2(page):
    switch = "x => app.extensionManager.setting.set('Comfy.VueNodes.Enabled', x)"
    page.evaluate(switch, True)
    try:
        yield
    finally:
        page.evaluate(switch, False)


@pytest.mark.parametrize("name", example_names())
def test_a_template_opens_whole_and_readable(page, infos, name):
    page.evaluate(LOAD, example(name))
    assert_posts(page, infos, example(name))
    layout = page.evaluate(LAYOUT)
    assert layout["zoom"] >= LEAST_ZOOM
    assert_apart(layout["boxes"], title_height=30)
    assert not page.evaluate(CUT_TITLES)


def test_no_templates_nodes_overlap_in_nodes_2(page, infos):
    if is_older(infos):
        pytest.skip("an older Nodes 2.0 has taller widgets")
    with nodes_2(page):
        for name in example_names():
            nodes = example(name)["nodes"]
            page.evaluate(LOAD, example(name))
            expect(page.locator(".lg-node", has_text=nodes[0]["title"]).first).to_be_visible()
            expect(page.locator(".lg-node")).to_have_count(len(nodes))
            assert_apart(page.locator(".lg-node").evaluate_all(NODES_2_BOXES))


def test_a_new_node_is_wide_enough_for_its_title(page, infos):
    page.evaluate(LOAD, example(FIRST))
    add = """types => {
        app.graph.clear();
        for (const type of types) app.graph.add(LiteGraph.createNode(type));
    }"""
    page.evaluate(add, list(own_nodes(infos)))
    assert not page.evaluate(CUT_TITLES)


@pytest.mark.parametrize("path", SAVED, ids=lambda path: path.stem)
def test_a_saved_workflow_opens_with_every_value_in_its_place(page, infos, path):
    workflow = json.loads(path.read_text(encoding="utf-8"))
    page.evaluate(LOAD, workflow)
    assert_posts(page, infos, workflow)


def test_a_message_that_an_older_page_saved_does_not_become_a_setting(page, infos):
    workflow = example(FIRST)
    node = next(x for x in workflow["nodes"] if x["type"] == "PreprocessCondition")
    node["widgets_values"][-1] = "Downloading"
    page.evaluate(LOAD, workflow)
    assert_posts(page, infos, example(FIRST))


def test_the_first_demo_shows_its_score_as_text_and_reloads_from_its_png(page, server):
    page.evaluate(LOAD, example(FIRST))
    prompt, outputs = posted(page), server.wait(queue(page))
    expect(
        page.get_by_text(outputs[node_id(prompt, "ConditionFidelity")]["text"][0])
    ).to_be_visible()
    note = page.get_by_text("Your own drawing:").locator("visible=true").last
    expect(note).to_have_css("font-size", "16px")
    image = server.files(outputs[node_id(prompt, "SaveImage")])[0]
    page.evaluate(LOAD, example("infinity_2b"))
    page.evaluate(LOAD_PNG, base64.b64encode(image).decode())
    assert posted(page) == prompt


def test_the_first_demo_takes_a_drawing_and_a_warning_goes_with_its_cause(page, server):
    drawing = write_drawing(server.base / "input/drawing.jpg")
    page.evaluate(LOAD, example(FIRST))
    set_widgets(page, "LoadImage", image=drawing.name)
    set_widgets(page, "ApplyReferenceAttention", adapter="demo sketch")
    connect(page, "LoadImage", 0, "ApplyReferenceAttention", "image")
    connect(page, "LoadImage", 1, "ApplyReferenceAttention", "mask")
    server.wait(queue(page))
    expect(page.get_by_text("The mask is empty")).to_be_visible()
    page.evaluate("nodeOf('ApplyReferenceAttention').disconnectInput(2)")
    outputs = server.wait(queue(page))
    expect(page.get_by_text("The mask is empty")).to_be_hidden()
    assert float(outputs[node_id(posted(page), "ConditionFidelity")]["text"][0].split()[1]) > 0.6


def test_only_the_widgets_that_apply_are_shown(page):
    page.evaluate(LOAD, example(FIRST))
    assert shown(page, "ConditionFidelity")[:5] == ["kind", "low", "high", "tolerance", "invert"]
    for kind, own in {"canny": ["low", "high"], "depth": ["depth_model"], "grey": []}.items():
        set_widgets(page, "PreprocessCondition", kind=kind)
        assert shown(page, "PreprocessCondition") == ["kind", *own, "max_side"]

    page.evaluate(LOAD, example("demo_variation"))
    assert shown(page, "ApplySourceImage") == ["strength", "source_prompt"]
    connect(page, "DrawDemoScene", 3, "ApplySourceImage", "mask")
    assert shown(page, "ApplySourceImage")[:3] == ["source_prompt", "mask_strength", "grow"]
    set_widgets(page, "ApplySourceImage", strength=0.5, source_prompt="a cone")
    assert {"strength", "prompt_strength"} <= set(shown(page, "ApplySourceImage"))


def test_nodes_2_also_shows_only_the_widgets_that_apply(page):
    with nodes_2(page):
        page.evaluate(LOAD, example("demo_palette"))
        node = page.locator(".lg-node", has_text="Preprocess Condition")
        expect(node).to_contain_text("cells")
        expect(node).not_to_contain_text("radius")
        set_widgets(page, "PreprocessCondition", kind="blur")
        expect(node).to_contain_text("radius")
        expect(node).not_to_contain_text("cells")


def test_the_template_browser_lists_the_demos_first(page):
    names = page.evaluate("app.api.getWorkflowTemplates()")["Ponder-Weaver"]
    assert names == [FIRST, *(name for name in example_names() if name != FIRST)]
    assert names[1].startswith("demo_")


@pytest.mark.parametrize(
    ("word", "title"),
    [
        ("edge", "Preprocess Condition (Canny Edge"),
        ("canny", "Preprocess Condition (Canny"),
        ("depth", "Preprocess Condition (Canny Edge, Depth"),
        ("inpaint", "Apply Source Image (Inpaint"),
        ("infinity", "Load VAR Backbone (Infinity"),
        ("adapter", "Apply Reference Attention (Adapter"),
        ("scaleweaver", "Apply Reference Attention"),
        ("ponderweaver", "Draw Demo Scene"),
    ],
)
def test_the_search_finds_the_node_for_a_job(page, infos, word, title):
    if word in ("depth", "scaleweaver", "ponderweaver") and is_older(infos):
        pytest.skip("an older search has no aliases, and misses the end of a long name")
    page.evaluate("app.extensionManager.command.execute('Workspace.SearchBox.Toggle')")
    try:
        page.locator("input:focus").fill(word, timeout=10_000)
        expect(page.get_by_role("option").filter(has_text=title)).to_have_count(1, timeout=5000)
    finally:
        page.keyboard.press("Escape")
        expect(page.get_by_role("option")).to_have_count(0)


def test_cancelled_training_shows_its_plot_step_and_file_and_lists_its_model(page, server):
    page.evaluate(LOAD, example("train_scaleweaver"))
    data = write_scenes(server.base / "input/few", range(4)).name
    settings = {"data": data, "name": "stopped", "batch_size": 1, "micro_batch": 1}
    set_widgets(page, "TrainScaleWeaverAdapter", **settings, steps=9999, save_every=1)
    page.evaluate("app.api.addEventListener('progress', x => window.bar = x.detail)")
    job = queue(page)
    page.wait_for_function("window.bar?.max === 9999")
    server.post("/interrupt", {})
    assert len(server.wait(job)) == 1
    ending = re.compile(r"Cancelled at step \d+\. Wrote scaleweaver/stopped\.safetensors")
    expect(page.get_by_text(ending)).to_be_visible()
    page.wait_for_function("nodeOf('TrainScaleWeaverAdapter').imgs?.[0].height === 288")
    page.wait_for_function(
        """JSON.stringify(LiteGraph.registered_node_types.ApplyReferenceAttention.nodeData)
        .includes("stopped.safetensors")"""
    )


def test_every_help_page_fits_the_width_of_its_panel(page, infos):
    page.evaluate(LOAD, example(FIRST))
    select = """type => {
        app.graph.clear();
        const node = Object.assign(LiteGraph.createNode(type), {pos: [700, 300]});
        app.graph.add(node);
        app.canvas.selectNode(node);
    }"""
    too_wide = []
    for name, info in own_nodes(infos).items():
        page.evaluate(select, name)
        page.get_by_test_id("info-button").click()
        text = page.locator("h1", has_text=info["display_name"]).locator("..")
        too_wide += [name] * text.evaluate("x => x.scrollWidth > x.clientWidth")
    assert not too_wide
