import csv
import json

import pytest
import torch

from ponderweaver.__main__ import main
from ponderweaver.conditions.filters import canny
from ponderweaver.conditions.geometry import resize
from ponderweaver.conditions.preprocess import fidelity, scoring_size
from ponderweaver.demo.scenes import draw_scene
from ponderweaver.files.images import read_image, write_image
from ponderweaver.training.data.survey import survey_data
from ponderweaver.training.evaluation import Protocol, evaluate
from server import COMFYUI


@pytest.fixture
def data(tmp_path):
    write_image(tmp_path / "data/=a.png", draw_scene(0).image[0])
    (tmp_path / "data/=a.txt").write_text('=HYPERLINK("x"), 東京', encoding="utf-8")
    return tmp_path / "data"


def results(folder):
    with (folder / "scores.csv").open(encoding="utf-8") as file:
        (row,) = csv.DictReader(file)
    return row, (folder / "table.md").read_text(encoding="utf-8")


def measured(data, shift=0, kinds=("canny",), **protocol):
    image, out = read_image(data / "=a.png").roll(shift, -1), data / "results"
    survey = survey_data(data, kinds, False)
    evaluate(survey, lambda *_: image, Protocol((128, 128), **protocol), out, lambda *_: None)
    assert survey_data(data, kinds, False).examples == survey.examples
    return results(out)


@pytest.mark.parametrize(("tolerance", "near"), [(1, "canny F1"), (0, "canny F1 within 1 px")])
def test_f1_is_given_exact_and_within_one_pixel(tolerance, near, data):
    row, table = measured(data, shift=1, tolerance=tolerance)
    assert float(row[near]) > 0.97 and float(row["canny F1 exact"]) < 0.7
    assert f"within {tolerance} px" in table and "were supplied" not in table


def test_a_supplied_map_is_scored_beside_its_real_image_and_says_so(data):
    for kind in ("canny", "normal"):
        write_image(data / kind / "=a.png", canny(draw_scene(1).image)[0])
    row, table = measured(data, kinds=("canny", "normal"))
    assert row["canny F1 of reference"] == row["canny F1"] and float(row["canny F1"]) < 0.5
    assert row["canny map"] == "canny/=a.png"
    assert "canny maps were supplied" in table and "normal maps are not scored" in table


def test_the_command_records_its_settings_and_users_text_stays_text(data, tmp_path):
    named = ["--data", str(data), "--out", str(tmp_path / "out"), "--negative", "a|`b`\n<i>"]
    main(["evaluate", "--model", "demo", "--kinds", "canny", "--seed", "7", *named])
    row, table = results(tmp_path / "out")
    assert (row["source"], row["seed"], row["caption"]) == (
        "'=a.png",
        "7",
        '\'=HYPERLINK("x"), 東京',
    )
    assert "| negative | `` a\\|`b` <i> `` |" in table
    settings = json.loads((tmp_path / "out/settings.json").read_text())
    assert (settings["seed"], settings["top_p"], settings["width"]) == (7, 0.97, 128)
    assert settings["control_strength"] == 1 and "steps" not in settings
    assert settings["adapter"]["canny"].endswith("scaleweaver_canny.safetensors")


@pytest.mark.parametrize(
    ("given", "steps", "strength"), [("", 25, 0.8), ("--steps 2 --control-strength 1", 2, 1)]
)
def test_pixelponders_steps_and_strength_are_recorded(given, steps, strength, data, tmp_path):
    named = ["--data", str(data), "--out", str(tmp_path / "out"), "--comfyui", str(COMFYUI)]
    main([*f"evaluate --model demo --kinds canny --method pixelponder {given}".split(), *named])
    settings = json.loads((tmp_path / "out/settings.json").read_text())
    assert (settings["steps"], settings["strength"]) == (steps, strength)
    assert not {"top_p", "control_strength"} & settings.keys()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("--method pixelponder --top-p 0.5", "--top-p is a setting of scaleweaver"),
        ("--control-net x.bin", "--control-net is a setting of pixelponder"),
        ("--steps 4", "--steps is a setting of pixelponder"),
        ("--method pixelponder --steps 0", "--steps must be 1 or more"),
        ("--method pixelponder --control-strength nan", "must be a finite number"),
    ],
)
def test_bad_sampling_settings_are_refused(given, message, data, tmp_path, capsys):
    named = ["--data", str(data), "--out", str(tmp_path / "out"), *given.split()]
    with pytest.raises(SystemExit):
        main(["evaluate", "--model", "demo", "--kinds", "canny", *named])
    assert message in capsys.readouterr().err


def test_an_enlarged_image_is_scored_at_its_maps_size():
    image = draw_scene(0).image
    result = fidelity("canny", large := resize(image, (1024, 1024)), canny(image))
    assert result.scores > 0.95 and result.overlay.shape == large.shape
    wide = torch.empty(1, 3, 512, 1024)
    assert (
        scoring_size("canny", wide, large, 128) == scoring_size("canny", wide, image) == (64, 128)
    )
    assert (
        scoring_size("depth", wide, image)
        == scoring_size("canny", wide, large, 4096)
        == (512, 1024)
    )
