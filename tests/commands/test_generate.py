import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageOps

from ponderweaver import demo
from ponderweaver.__main__ import main
from ponderweaver.conditions.filters import canny
from ponderweaver.conditions.preprocess import fidelity
from ponderweaver.demo.scenes import FIRST_UNSEEN, draw_scene
from ponderweaver.files.images import read_image, to_pillow

SCENE = draw_scene(FIRST_UNSEEN + 2)
EDGES = to_pillow(canny(SCENE.image)[0])


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    EDGES.save("edges.png")
    to_pillow(SCENE.image[0]).save("scene.png")


def generate(*arguments, model="demo"):
    main(["generate", "--model", model, "--prompt", SCENE.caption, "--out", "o.png", *arguments])


def test_a_model_by_path_finds_its_companions_and_adapter(tmp_path):
    folder = shutil.copytree(demo.FOLDER, tmp_path / "模型 copy")
    generate("--control", "Canny=edges.png", model=str(folder / demo.TRANSFORMER))
    found, wanted = read_image(tmp_path / "o.png"), read_image(tmp_path / "edges.png")
    assert fidelity("canny", found, wanted).scores > 0.8


def test_a_mask_limits_the_change_and_a_batch_is_numbered(tmp_path):
    Image.fromarray(np.indices((128, 128))[1] < 30).save("mask.png")
    generate("--source", "scene.png", "--mask", "mask.png", "--batch", "2")
    source, first, second = (read_image(tmp_path / f"{x}.png") for x in ("scene", "o_0", "o_1"))
    assert torch.equal(first[..., 70:], source[..., 70:]) and not torch.equal(first, second)


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    EDGES.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


def transparent(path):
    white = Image.new("RGB", EDGES.size, "white")
    white.putalpha(EDGES.convert("L"))
    white.save(path)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("grey.PNG", ImageOps.grayscale(EDGES).save),
        ("one bit.bmp", EDGES.convert("1").save),
        ("palette.gif", EDGES.save),
        ("16 bits.png", Image.fromarray(np.array(EDGES)[..., 0].astype(np.uint16) * 257).save),
        ("cmyk.tif", EDGES.convert("CMYK").save),
        ("повёрнут.png", rotated),
        ("alpha.png", transparent),
    ],
)
def test_an_image_as_people_save_it_reads_as_the_clean_one(name, save, tmp_path):
    save(tmp_path / name)
    assert torch.equal(read_image(tmp_path / name), read_image(tmp_path / "edges.png"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--control", "canny=lost.png"], "lost.png"),
        (["--control", "edges.png"], "KIND=FILE"),
        (["--control", "canny,depth=edges.png"], "names several kinds"),
        (["--control", "pose=edges.png"], "Found 0 pose adapters"),
        (["--mask", "edges.png"], "need --source"),
        (["--style-strength", "2"], "need --style"),
        (["--style", "scene.png", "--out", "scene.png"], "would overwrite the input"),
        (["--source", "scene.png", "--mask-strength", "2"], "mask_strength must be from 0 to 1"),
        (["--source", "scene.png", "--out", "scene.png"], "would overwrite the input"),
        (["--out", "o.txt"], "End it in .png"),
        (["--seed", "-1"], "seed must be"),
        (["--device", "nowhere"], "Cannot use the device"),
    ],
)
def test_bad_input_ends_with_its_cause(arguments, cause, capsys, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        generate(*arguments)
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "o.png").exists()


def test_a_drawing_and_a_large_photograph_control_as_a_clean_map_does(tmp_path):
    ImageOps.invert(EDGES).save("drawing.png")
    large = draw_scene(FIRST_UNSEEN + 2, (1024, 1024)).image
    to_pillow((large[0] + 0.1 * torch.randn(1024, 1024)).clamp(0, 1)).save("grainy.jpg")

    def score(*arguments):
        generate(*arguments)
        found, wanted = read_image(tmp_path / "o.png"), read_image(tmp_path / "edges.png")
        return fidelity("canny", found, wanted).scores

    assert score("--control", "canny=drawing.png") == score("--control", "canny=edges.png") > 0.9
    assert score("--control-from", "canny=grainy.jpg") > 0.9
    assert score("--control", "canny=drawing.png", "--invert", "no") < 0.5


def test_a_mask_from_the_mask_editor_is_its_transparent_part(tmp_path):
    mask = np.indices((128, 128))[1] < 30
    Image.fromarray(mask).save("mask.png")
    edited = Image.open("scene.png")
    edited.putalpha(Image.fromarray(~mask))
    edited.save("edited.png")
    generate("--source", "scene.png", "--mask", "mask.png", "--out", "plain.png")
    for source in ("scene.png", "edited.png"):
        generate("--source", source, "--mask", "edited.png")
        assert np.array_equal(Image.open("o.png"), Image.open("plain.png"))


def test_an_edit_keeps_the_colour_profile_and_alpha(caplog):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    source = Image.open("scene.png")
    source.putalpha(Image.linear_gradient("L").resize(source.size))
    source.save("layer.png", icc_profile=profile, dpi=(300, 300))
    Image.fromarray(np.indices((128, 128))[1] < 30).save("mask.png")
    for out in ("o.png", "o.jpg"):
        generate("--source", "layer.png", "--mask", "mask.png", "--out", out)
        assert Image.open(out).info["icc_profile"] == profile
        assert Image.open(out).info["dpi"] == pytest.approx((300, 300), abs=0.01)
    generate("--source", "layer.png", "--strength", "0", "--out", "o.bmp")
    assert "o.bmp cannot hold the source's colour profile" in caplog.text
    changed = np.array(Image.open("o.png")) != np.array(source)
    assert changed.any() and not changed[:, 46:].any() and not changed[..., 3].any()
    assert np.array(Image.open("o.jpg"))[0].max() < 16 and "o.jpg cannot hold" in caplog.text


def test_a_profile_of_another_colour_space_is_not_put_on_rgb():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    EDGES.convert("CMYK").save("print.tif", icc_profile=profile.replace(b"RGB ", b"CMYK", 1))
    generate("--source", "print.tif", "--strength", "0")
    assert "icc_profile" not in Image.open("o.png").info


def test_a_blank_map_and_an_empty_mask_are_reported(caplog):
    Image.new("L", (64, 64)).save("black.png")
    generate("--control", "canny=black.png", "--source", "scene.png", "--mask", "black.png")
    assert "canny map is blank" in caplog.text and "empty, so nothing changes" in caplog.text


def test_options_with_nothing_to_act_on_are_reported_and_home_is_expanded(caplog, monkeypatch):
    monkeypatch.setenv("HOME", "home")
    generate("--grow", "5", "--invert", "yes", "--out", "~/o.png")
    assert "grow is ignored" in caplog.text and "invert is ignored" in caplog.text
    assert Image.open("home/o.png").size == (128, 128)
