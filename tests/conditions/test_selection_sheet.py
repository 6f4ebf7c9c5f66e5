import math
from itertools import combinations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageDraw

from ponderweaver.conditions.selection_sheet import (
    MAX_PANELS,
    SHEET_WIDTH,
    SOURCE,
    Selection,
    colours_of,
    selection_map,
)
from ponderweaver.conditions.sets import MAX_CONDITIONS
from sheets import colours, panels

RED, GREEN = (1, 0, 0), (0, 1, 0)
HALVES = torch.eye(2)[:, None]


def test_a_sheet_has_its_title_legend_and_a_label_over_each_map(monkeypatch):
    written = []
    monkeypatch.setattr(ImageDraw.ImageDraw, "text", lambda _, at, text, *__: written.append(text))
    shares = {"step 1": HALVES, "step 2": torch.ones(2, 1, 2), "step 3": None}
    first, second, third = panels(Selection("Title", (8, 16), ["canny", "depth"], shares).sheet())
    assert written == ["Title", "canny", "depth", "stripes: shared", "no control", *shares]
    assert colours(first[..., :32]) == {RED} and colours(first[..., 32:]) == {GREEN}
    assert colours(second[..., :32]) == {RED, GREEN} and not third.any()


def test_conditions_of_one_kind_are_numbered_and_differ_in_colour():
    selection = Selection("", (8, 8), ["canny", "canny"], {"step 1": HALVES})
    assert list(selection.legend()) == ["canny 1", "canny 2"]
    assert len(colours(panels(selection.sheet()))) == 2
    found = colours_of([*["canny"] * MAX_CONDITIONS, SOURCE])
    assert found[0] == RED and min(math.dist(*x) for x in combinations(found, 2)) > 0.35


@pytest.mark.parametrize(("canny", "depth"), [(1, 1), (0.25, 0.75), (3, 1), (0.25, 0.25)])
def test_stripes_are_as_wide_as_the_shares_and_a_faint_token_is_dark(canny, depth):
    shares = torch.tensor([canny, depth]).view(2, 1, 1, 1)
    image = selection_map(shares, ["canny", "depth"], (96, 96))
    wanted = torch.tensor([canny, depth, 0]) / max(1, canny + depth)
    torch.testing.assert_close(image.mean((0, 2, 3)), wanted)


@given(st.integers(1, 150), st.integers(64, 2048), st.integers(64, 2048))
def test_every_map_stands_apart_at_any_length_and_shape(steps, height, width):
    shares = {f"step {step}": HALVES for step in range(steps)}
    sheet = Selection("", (height, width), ["canny", "depth"], shares).sheet()
    assert sheet.shape[3] == SHEET_WIDTH and sheet.shape[2] < 3 * SHEET_WIDTH
    assert len(panels(sheet)) == len(range(0, steps, math.ceil(steps / MAX_PANELS)))
