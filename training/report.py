"""Tables and contact sheets."""

import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from einops import rearrange
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ..conditions.geometry import resize
from ..files.atomic import replacing
from ..files.images import to_pillow

SHEET_COLUMNS = 8
LABEL_WIDTH = 120


def as_code(text: object) -> str:
    """Return Markdown that shows a user's text as it is, on one line, also in a table's cell."""
    line = " ".join(str(text).splitlines()).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`" * bool(line)


def write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Write rows. Text that a spreadsheet would run as a formula gets an apostrophe before it."""

    def cell(x: object) -> object:
        return f"'{x}" if isinstance(x, str) and re.match(r"\s*[-=+@]", x) else x

    with (
        replacing(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file).writerows(map(cell, x) for x in (rows[0], *(y.values() for y in rows)))


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Return a table, with numbers to three decimals, or to none from 100 up."""

    def line(row: Sequence[object]) -> str:
        cells = (f"{x:.{0 if x >= 100 else 3}f}" if isinstance(x, float) else str(x) for x in row)
        return "| " + " | ".join(cells) + " |\n"

    return "".join(map(line, (header, ["---"] * len(header), *rows)))


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a table."""
    print(markdown_table(header, rows), flush=True)


def save_sheet(path: Path, rows: Mapping[str, Tensor], side: int = 128) -> None:
    """Write the first images of each labelled row."""
    cells = torch.stack(
        [resize(row[:SHEET_COLUMNS].float(), (side, side)) for row in rows.values()]
    )
    padded = torch.nn.functional.pad(cells, (0, 2, 0, 2), value=1.0)
    grid = to_pillow(rearrange(padded, "r n c h w -> c (r h) (n w)"))
    sheet = Image.new("RGB", (LABEL_WIDTH + grid.width, grid.height), "white")
    sheet.paste(grid, (LABEL_WIDTH, 0))
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
    for index, label in enumerate(rows):
        middle = (LABEL_WIDTH // 2, (index + 0.5) * (side + 2))
        pen.text(middle, label, "black", font, anchor="mm", align="center")
    with replacing(path) as partial:
        sheet.save(partial, Image.registered_extensions()[path.suffix], quality=92, subsampling=0)
