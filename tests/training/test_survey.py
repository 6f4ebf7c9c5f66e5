"""Each layout is read rightly, or refused by name."""

import json
import os

import pytest
from PIL import Image

from ponderweaver.training.data import survey as module
from ponderweaver.training.data.survey import survey_data

CAPTION = "a café, in 東京"


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write(tmp_path):
    """Make files in `data`: the images named in a string, and texts from a dict."""

    def write(images="", texts=None):
        for name, content in (dict.fromkeys(images.split()) | (texts or {})).items():
            path = tmp_path / "data" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if content is None:
                Image.new("RGB", (8, 8)).save(path, "PNG")
            elif isinstance(content, list):
                path.write_text("\n".join(map(json.dumps, content)))
            else:
                path.write_bytes(content.encode() if isinstance(content, str) else content)
        return (tmp_path / "data").relative_to(tmp_path)

    return write


def found(path, kinds="canny", **options):
    survey = survey_data(path, kinds.split(), False, **options)
    return [
        (survey.name(x.image), x.caption, *map(survey.name, x.maps.values()))
        for x in survey.examples
    ]


def told(path, kinds="canny", **options):
    return "\n".join(survey_data(path, kinds.split(), False, **options).describe())


@pytest.mark.parametrize(
    "data",
    [
        CAPTION.encode(),
        f"{CAPTION}\r\n\r\n".encode("utf-8-sig"),
        f"\n {CAPTION.replace(', ', ',' + chr(10))}".encode("utf-16"),
    ],
)
@pytest.mark.parametrize(
    "names", [("a.png", "a.txt"), ("Фото.1.JPG", "фото.1.TXT"), ("a.png", "a.png.txt")]
)
def test_a_folder_as_people_save_it(data, names, write):
    image, caption = (f"inner/{name}" for name in names)
    path = write(f"{image} ._a.png .DS_Store Thumbs.db desktop.ini __MACOSX/b.png", {caption: data})
    assert found(path) == [(image, CAPTION)] and "Skipped" not in told(path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "data.jsonl",
            [{"image": "D:\\old\\x\\images\\a.png", "text": CAPTION, "hed": "/x/hed/a.png"}],
        ),
        ("data.jsonl", "\ufeff" + json.dumps({"image": "./x/data/images/a.png", "text": CAPTION})),
        ("data.jsonl", [{"image": "images/a.png", "text": [CAPTION + " \ud83d", "other"]}]),
        (
            "metadata.jsonl",
            [{"file_name": "images/a.png", "caption": CAPTION, "soft_edge_file_name": "hed/a.png"}],
        ),
        (
            "train.jsonl",
            [{"text": CAPTION, "image": "images/a.png", "conditioning_image": "hed/a.png"}],
        ),
        ("prompt.json", [{"source": "hed/a.png", "target": "images/a.png", "prompt": CAPTION}]),
        ("metadata.csv", f'file_name,text,hed\nimages/a.png,"{CAPTION}",hed/a.png\n,,\n  \n'),
        ("metadata.csv", f"\ufeffFile_Name;Text;hed;;\r\nimages/a.png;{CAPTION};hed/a.png;;\r\n"),
        ("metadata.csv", f',file_name,text\n0,images/a.png,"{CAPTION}"\n'),
        ("metadata.tsv", f"file_name\ttext\nimages/a.png\t{CAPTION}\n"),
    ],
)
def test_every_table_gives_the_same_example(name, text, write):
    path = write("images/a.png hed/a.png", {name: text})
    wanted = [("images/a.png", CAPTION, "hed/a.png")]
    assert found(path, "soft_edge") == found(path / name, "soft_edge") == wanted


@pytest.mark.parametrize("given", ["toy", "toy/splits", "toy/splits/1.000_000000001.jsonl"])
def test_infinitys_tables_are_read_with_their_long_captions(given, write):
    def row(name):
        captions = {
            "long_caption": f"long {name}",
            "long_caption_type": "InternVL",
            "text": "short",
        }
        return [{"image_path": f"data/toy/images/{name}.jpg", "h_div_w": 1.0} | captions]

    tables = {
        "toy/splits/1.000_000000001.jsonl": row("a"),
        "toy/splits/1.500_000000001.jsonl": row("b"),
    }
    path = write("toy/images/a.jpg toy/images/b.jpg toy/images/unlisted.jpg", tables)
    examples = survey_data(path / given, ["canny"], False).examples
    wanted = [("a.jpg", "long a"), ("b.jpg", "long b")][: 1 if "." in given else 2]
    assert [(x.image.name, x.caption) for x in examples] == wanted


# The kind, the images, the other files, and the examples.
READ = {
    "captioned images in folders named as kinds": (
        "canny",
        "a.png blur/b.png sketch/a.png",
        {"a.txt": "x", "blur/b.txt": "y", "sketch/a.txt": "z"},
        [("a.png", "x"), ("blur/b.png", "y"), ("sketch/a.png", "z")],
    ),
    "the same when that kind is trained": (
        "sketch",
        "a.png sketch/b.png",
        {"a.txt": "x", "sketch/b.txt": "y"},
        [("a.png", "x"), ("sketch/b.png", "y")],
    ),
    "maps with copies of the captions": (
        "sketch",
        "a.png sketch/a.png",
        {"a.txt": "x", "sketch/a.txt": "x"},
        [("a.png", "x", "sketch/a.png")],
    ),
    "maps beside their images": (
        "canny",
        "a.jpg a_canny.png a-depth.png",
        {},
        [("a.jpg", "", "a_canny.png")],
    ),
    "maps with an ending in any folder": (
        "soft_edge",
        "images/a_1.jpg maps/a_1_soft_edge.png",
        {},
        [("images/a_1.jpg", "", "maps/a_1_soft_edge.png")],
    ),
    "maps with an ending in their folder": (
        "canny",
        "a.jpg canny/a_canny.png",
        {},
        [("a.jpg", "", "canny/a_canny.png")],
    ),
    "an image whose name ends in a kind": (
        "blur",
        "motion_blur.png",
        {},
        [("motion_blur.png", "")],
    ),
    "nested maps": (
        "canny",
        "cats/1.png dogs/1.png canny/cats/1.png dogs/canny/1.png",
        {},
        [("cats/1.png", "", "canny/cats/1.png"), ("dogs/1.png", "", "dogs/canny/1.png")],
    ),
    "names that differ in case": (
        "canny",
        "Cat.png cat.png canny/Cat.png canny/cat.png",
        {"Cat.txt": "big", "cat.txt": "small"},
        [("Cat.png", "big", "canny/Cat.png"), ("cat.png", "small", "canny/cat.png")],
    ),
    "one caption for them": (
        "canny",
        "Cat.png cat.png",
        {"cat.txt": "x"},
        [("Cat.png", ""), ("cat.png", "x")],
    ),
    "a stray caption in another case": (
        "canny",
        "cat.png",
        {"Cat.txt": "x", "cat.txt": "y"},
        [("cat.png", "y")],
    ),
    "a kind of any name": (
        "thermal",
        "a.png thermal/a.png normal/a.png",
        {},
        [("a.png", "", "thermal/a.png")],
    ),
    "maps of an unknown kind": ("canny", "a.png thermal/a.png", {"a.txt": "x"}, [("a.png", "x")]),
    "untyped maps": (
        "pose",
        "images/a.png conditioning_images/a.png",
        {},
        [("images/a.png", "", "conditioning_images/a.png")],
    ),
    "a run in the data": (
        "canny",
        "a.png x.run/loss.png",
        {"x.run/settings.json": "{}"},
        [("a.png", "")],
    ),
}


@pytest.mark.parametrize("case", READ)
def test_a_layout_is_read_rightly(case, write):
    kinds, images, texts, wanted = READ[case]
    assert found(write(images, texts), kinds) == wanted


def table(*rows):
    return {"metadata.csv": "\n".join(["file_name,text", *rows, ""])}


# The kinds, the images, the other files, and the message.
REFUSED = [
    ("canny", "a.png", {"b.HEIC": "?", "b.txt": "x"}, "b.HEIC is in a format"),
    ("depth", "cats/1.png dogs/1.png depth/1.png", {}, "depth/1.png could belong to .*cats.*dogs"),
    ("depth", "1.png cats/1.png depth/1.png", {}, "cats/1.png has no depth map"),
    ("canny", "a.png a.jpg", {"a.txt": "x"}, "a.txt could belong to"),
    ("canny", "Cat.png cat.png", {"CAT.txt": "x"}, "CAT.txt could belong to"),
    ("canny", "a.png a_canny.png canny/a.png", {}, "a.png has two canny maps"),
    ("canny", "a.png canny/edges_a.png", {}, "edges_a.png looks like a canny map"),
    ("canny", "1/image.png 1/canny.png", {}, "canny.png looks like a map"),
    ("sketch", "a.png sketch/a.png", {"a.txt": "x", "sketch/a.txt": "y"}, "another caption"),
    ("lineart", "a.png", {}, "a.png has no lineart map"),
    ("cany", "a.png", {}, "named cany, or .* derived from the images: canny, .*grey, .*depth"),
    ("canny depth", "a.png conditioning_images/a.png", {}, "does not say which kind"),
    ("canny", "a.png", {"labels.csv": "image,text\na.png,x"}, "labels.csv may hold them"),
    ("canny", "a.png b.png", table('a.png,"a cat', "b.png,a dog"), "line 2: a quote"),
    ("canny", "a.png b.png", table('a.png,"a cat', 'b.png,"a dog"'), "line 2: a quote"),
    ("canny", "a.png b.png", table('a.png,"a cat', 'b.png,a nail of 3"'), "line 2: a quote"),
    ("canny", "a.png", table('a.png,"big" cat'), "line 2: a quote"),
    ("canny", "a.png", table("a.png,a cat, asleep"), "line 2: .*too many CSV cells"),
    ("canny", "a.png", {"metadata.csv": ",file_name,text\n0,a.png,a cat, asleep"}, "too many CSV"),
    ("canny", "train/0.png", table("val/train/0.png,x"), "line 2: there is no file .*val/train/0"),
    (
        "canny",
        "train/0.png",
        table("/old/val/train/0.png,x", "/old/train/0.png,y"),
        "lines 2 and 3",
    ),
    ("canny", "a.png", {"metadata.csv": "My images\nfile_name,text\na.png,x"}, "a header row"),
    (
        "canny",
        "a.png",
        {"metadata.csv": "file_name,text,text\na.png,x,y"},
        "two columns named text",
    ),
    (
        "canny",
        "a.png",
        {"data.jsonl": '\n{"image": "a.png", "about": "x"}\n{"image": \n'},
        "(?s)line 2: no .*text.*line 3: not one JSON",
    ),
    (
        "canny",
        "a.png b.png",
        {"a.txt": "café".encode("cp1252"), "b.txt": "😀".encode()[:2]},
        "(?s)a.txt is not Unicode.*b.txt is not",
    ),
]


@pytest.mark.parametrize(("kinds", "images", "texts", "message"), REFUSED)
def test_a_layout_in_doubt_is_refused_by_name(kinds, images, texts, message, write):
    with pytest.raises(ValueError, match=message):
        found(write(images, texts), kinds)


@pytest.mark.parametrize("name", ["dataset.toml", "list.txt"])
def test_only_prompts_are_read_as_prompts(name, write):
    path = write("", {name: "a.png\ta cat", "p.txt": "one\r\n\r\n two \r\n"})
    assert [x.caption for x in survey_data(path / "p.txt", ["canny"], False).examples] == [
        "one",
        "two",
    ]
    with pytest.raises(ValueError, match=name):
        found(path / name)


def test_coco_gives_each_images_first_caption(write):
    notes = [{"image_id": 7, "caption": text} for text in ("first ", "second")]
    coco = json.dumps({"images": [{"id": 7, "file_name": "7.jpg"}], "annotations": notes})
    path = write("val2017/7.jpg", {"annotations/captions_val2017.json": coco})
    (example,) = survey_data(path / "annotations/captions_val2017.json", ["canny"], False).examples
    assert (example.caption, example.image) == ("first", path.absolute() / "val2017/7.jpg")


def test_links_are_followed_but_no_image_is_read_twice(write):
    path = write("cats/a.png ../elsewhere/b.png ../c.png")
    for name, target in {
        "loop": ".",
        "again": "cats",
        "cats/up": "../..",
        "more": "../elsewhere",
    }.items():
        (path / name).symlink_to(target)
    assert found(path, root=path) == [("cats/a.png", ""), ("more/b.png", "")]
    assert "Skipped 3 (a link" in told(path)


@pytest.mark.parametrize("column", ["image", "canny"])
@pytest.mark.parametrize("written", ["../private.png", "..\\private.png", "{}/private.png"])
def test_a_table_cannot_name_a_file_outside_the_root(written, column, write, tmp_path):
    row = {"image": "a.png", "text": "x", column: written.format(tmp_path)}
    path = write("a.png ../private.png", {"data.jsonl": [row]})
    assert "private.png" in str(found(path))
    with pytest.raises(ValueError, match="line 1: .*private.png lies outside"):
        found(path, root=path)


def test_kohyas_folders_repeat_but_dates_do_not(write):
    counts = {"10_cat": 10, "5_1girl": 5, "img/2_a/b": 2}
    counts |= dict.fromkeys(["2024_trip", "12_05", "12_05_24", "3_May_2024", "01_intro", "7"], 1)
    path = write(" ".join(f"{name}/a.png" for name in counts))
    survey = survey_data(path, ["canny"], False)
    assert {survey.name(x.image.parent): x.repeats for x in survey.examples} == counts
    assert "1 repeated 10 times an epoch: 10_cat/a.png." in survey.describe()


def test_what_was_found_and_skipped_is_told(write):
    images = "a.png b.png pose/a.png pose/b.png pose/c.png depth/a.png out/loss.png .hidden.png"
    path = write(images, {"a.txt": "x", "gone.txt": "y", "clip.mp4": "?"})
    survey = survey_data(path, ["canny", "pose"], False, ignore=[path / "out"])
    assert "Skipped 1 (past the limit of 1): b.png" in told(path, ignore=[path / "out"], limit=1)
    assert (survey.images, survey.supplied_maps, survey.sizes) == (2, 2, [(8, 8), (8, 8)])
    assert survey.describe() == [
        "Found 2 images in data.",
        "1 with no caption, so the empty prompt: b.png.",
        "The canny maps are derived from the images.",
        "The pose maps are supplied: pose/a.png, pose/b.png.",
        "Skipped 1 (hidden): .hidden.png.",
        "Skipped 1 (the files of a run or an evaluation): out.",
        "Skipped 1 (text that is no image's caption): gone.txt.",
        "Skipped 1 (taken for depth maps, which this run does not use): depth/a.png.",
        "Skipped 1 (pose maps of no image): pose/c.png.",
        "Skipped 1 (not an image, a caption or the table in use): clip.mp4.",
    ]
    assert "Skipped 1 (images that no table lists): b.png" in told(
        write("", table("a.png,x")), ignore=[path / "out"]
    )


def test_all_faults_are_named_before_any_work(write):
    path = write("b.png c.png pose/a.png", {"c.txt": b"\xe9"})
    Image.effect_noise((300, 300), 50).save(path / "a.jpg")
    os.truncate(path / "a.jpg", 9000)
    Image.new("RGB", (16, 8)).save(path / "pose/b.png")
    message = r"(?s)c.txt is not.*c.png has no pose.*Cannot read .*a.jpg.*b.png has another shape"
    with pytest.raises(ValueError, match=message):
        found(path, "pose")


def test_a_file_is_decoded_once_until_it_changes(write, monkeypatch, tmp_path):
    def decoded(**options):
        seen.clear()
        found(path, **options)
        return [file.name for file in seen]

    path, seen, check = write("a.png b.png"), [], module.checked_size
    monkeypatch.setattr(module, "checked_size", lambda file: seen.append(file) or check(file))
    assert decoded() == ["a.png", "b.png"] and len(list(tmp_path.rglob("*"))) == 3
    cache = path / "cache"
    assert (decoded(cache=cache), decoded(cache=cache)) == (["a.png", "b.png"], [])
    Image.new("RGB", (9, 9)).save(path / "b.png")
    assert decoded(cache=cache) == ["b.png"]
    os.truncate(cache / "checked.json", 10)
    assert decoded(cache=cache) == ["a.png", "b.png"]
