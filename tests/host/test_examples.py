import pytest

from help_pages import own_nodes, page
from workflows import EXAMPLES, as_prompt, example, example_names, widgets


@pytest.fixture(scope="module")
def ours(infos):
    return own_nodes(infos)


def test_every_input_has_a_tooltip_and_every_help_page_agrees_with_them(ours):
    assert {"LoadVARBackbone", "ApplyReferenceAttention", "ScaleWeaverSampler"} <= ours.keys()
    assert {"MultiConditionPatchAdapter", "PonderSampler"} <= ours.keys()
    for node in ours.items():
        path, text = page(*node)
        assert path.read_text(encoding="utf-8") == text, "Run `make help-pages`."


def test_a_help_page_has_no_table_since_the_panel_would_cut_it_off(ours):
    assert not [name for name, info in ours.items() if "\n|" in page(name, info)[1]]


def test_every_node_is_in_a_subcategory_and_its_rules_name_its_inputs(ours):
    for name, info in ours.items():
        assert info["category"].startswith("PonderWeaver/"), name
        inputs = info["input"].get("required", {}) | info["input"].get("optional", {})
        for _, options in inputs.values():
            assert options.get("shown_if", {}).keys() <= inputs.keys(), name


def test_every_node_is_in_an_example(ours):
    used = {node["type"] for name in example_names() for node in example(name)["nodes"]}
    assert ours.keys() <= used


@pytest.mark.parametrize("name", example_names())
def test_an_example_is_listed_with_a_thumbnail_and_fits_its_nodes(name, server, infos):
    assert name in server.get("/api/workflow_templates").json()["Ponder-Weaver"]
    assert (EXAMPLES / f"{name}.jpg").is_file()
    for node in example(name)["nodes"]:
        if node["type"] != "MarkdownNote":
            count = sum(1 + has_control for _, _, has_control in widgets(infos[node["type"]]))
            assert len(node["widgets_values"]) == count, node["type"]


@pytest.mark.parametrize("name", example_names("demo_"))
def test_a_demo_workflow_saves_images(name, server, infos):
    prompt = as_prompt(example(name), infos)
    outputs = server.run(prompt)
    saved = [node for node in prompt if prompt[node]["class_type"] == "SaveImage"]
    assert saved and all(server.images(outputs[node]).std() > 0.05 for node in saved)
