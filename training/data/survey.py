"""Finding and checking a run's data, and telling what was found."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from ...conditions.geometry import Size
from ...conditions.preprocess import DERIVED_KINDS
from ...files.atomic import replacing
from ...files.images import checked_size
from .examples import Example, Search, printable, refuse
from .folders import read_folder, read_table

# Given what is being done, how many are done, and of how many. It may raise, to cancel.
Status = Callable[[str, int, int], None]
SHOWN_FILES = 3
# How far a map's aspect ratio may be from its image's.
SHAPE_TOLERANCE = 0.05


@dataclass(frozen=True)
class Survey:
    """Checked examples, with each image's size, each file's SHA-256, and what was left out."""

    path: Path
    kinds: Sequence[str]
    examples: Sequence[Example]
    sizes: Sequence[Size | None]
    digests: Mapping[Path, str]
    skipped: Mapping[str, Sequence[Path]]

    @property
    def images(self) -> int:
        """The number of images, counting those that will be generated from prompts."""
        return len(self.examples)

    @property
    def supplied_maps(self) -> int:
        """The number of map files that will be used."""
        return len({file for example in self.examples for file in example.maps.values()})

    @property
    def derived(self) -> list[str]:
        """The kinds whose maps are made from the images."""
        return [kind for kind in self.kinds if kind not in self.examples[0].maps]

    def describe(self) -> list[str]:
        """Return lines that tell what was found, and what was skipped and why."""
        first = self.examples[0]
        what = "images" if first.image else "prompts, whose images the model generates,"
        lines = [f"Found {self.images} {what} in {self.path}."]
        bare = [x.image for x in self.examples if x.image and not x.caption]
        if len(bare) == self.images:
            lines.append("No image has a caption, so all have the empty prompt.")
        elif bare:
            lines.append(f"{len(bare)} with no caption, so the empty prompt: {self._some(bare)}.")
        for count in sorted({x.repeats for x in self.examples} - {1}):
            images = [x.image for x in self.examples if x.image and x.repeats == count]
            lines.append(f"{len(images)} repeated {count} times an epoch: {self._some(images)}.")
        for kind in self.kinds:
            files = [x.maps[kind] for x in self.examples if kind in x.maps]
            source = f"supplied: {self._some(files)}" if files else "derived from the images"
            lines.append(f"The {kind} maps are {source}.")
        lines += (f"Skipped {len(x)} ({why}): {self._some(x)}." for why, x in self.skipped.items())
        return list(map(printable, lines))

    def name(self, file: Path) -> str:
        """Return a file's path from the data's folder."""
        folder = (self.path if self.path.is_dir() else self.path.parent).absolute()
        inside = file.absolute().is_relative_to(folder)
        return (file.absolute().relative_to(folder) if inside else file).as_posix()

    def _some(self, files: Sequence[Path]) -> str:
        more = f" and {len(files) - SHOWN_FILES} more" if len(files) > SHOWN_FILES else ""
        return ", ".join(map(self.name, files[:SHOWN_FILES])) + more


def survey_data(
    path: Path,
    kinds: Sequence[str],
    has_depth: bool,
    *,
    root: Path | None = None,
    ignore: Iterable[Path] = (),
    cache: Path | None = None,
    status: Status = lambda *_: None,
    limit: int | None = None,
) -> Survey:
    """Find the examples in a folder or a file, decode their files, and refuse all faults at once.

    No file may lie outside `root`, and folders in `ignore` are skipped. `cache` remembers the
    files that were checked. `limit` keeps the first examples only.
    """
    search, ignore = Search(kinds, root), [*ignore, *([cache] if cache else [])]
    if not search.confined(path):
        refuse([f"{path} lies outside {root}."])
    path = search.confined(path) or path
    examples = (read_folder if path.is_dir() else read_table)(path, ignore, search)
    if not examples:
        left = [f"Skipped {files[0]}: {why}." for why, files in search.skipped.items()]
        refuse(search.faults or [f"{path} holds no images or prompts.", *left])
    search.faults += _missing_maps(examples, kinds, has_depth)
    if limit is not None and (rest := [x.image for x in examples[limit:] if x.image]):
        search.skipped[f"past the limit of {limit}"] += rest
    examples = examples[:limit]
    files = list(dict.fromkeys(file for example in examples for file in example.files))
    sizes, digests = dict[Path, Size](), dict[Path, str]()
    with _remembered(cache) as known:
        for index, file in enumerate(files):
            status("Checking images", index, len(files))
            try:
                sizes[file], digests[file] = _check(file, known)
            except ValueError as error:
                search.faults.append(str(error))
    refuse([*search.faults, *_misshapen_maps(examples, sizes)])
    own = [sizes[x.image] if x.image else None for x in examples]
    return Survey(path, kinds, examples, own, digests, search.skipped)


def _missing_maps(examples: Sequence[Example], kinds: Sequence[str], depth: bool) -> Iterator[str]:
    for kind in kinds:
        lacking = [x.image or x.caption for x in examples if kind not in x.maps]
        remedy = f"Supply one for every image, in a folder or a column named {kind}"
        # A kind that some examples supply is not derived for the others: the two could differ.
        if len(lacking) < len(examples):
            yield from (f"{name} has no {kind} map. {remedy}." for name in lacking)
        elif kind not in DERIVED_KINDS or (kind == "depth" and not depth):
            derivable = f"choose a kind that is derived from the images: {', '.join(DERIVED_KINDS)}"
            other = "a depth model" if kind == "depth" else derivable
            yield f"{lacking[0]} has no {kind} map, nor has any other. {remedy}, or {other}."


def _misshapen_maps(examples: Sequence[Example], sizes: Mapping[Path, Size]) -> Iterator[str]:
    for example in examples:
        for file in example.maps.values():
            if example.image and example.image in sizes and file in sizes:
                (height, width), (rows, columns) = sizes[example.image], sizes[file]
                if abs(rows * width / (columns * height) - 1) > SHAPE_TOLERANCE:
                    yield f"{file} has another shape than its image, {example.image}."


@contextlib.contextmanager
def _remembered(cache: Path | None) -> Iterator[dict[str, Any]]:
    """Yield the record of checked files. One process holds it at a time, so only one decodes."""
    known: dict[str, Any] = {}
    if cache is None:
        yield known
        return
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "checked.lock"):
        with contextlib.suppress(OSError, ValueError, TypeError):
            known |= json.loads((cache / "checked.json").read_bytes())
        before = dict(known)
        try:
            yield known
        finally:
            if known != before:
                with replacing(cache / "checked.json") as partial:
                    partial.write_text(json.dumps(known))


def _check(file: Path, known: dict[str, Any]) -> tuple[Size, str]:
    """Return an image's size and digest, decoding it unless it is known and unchanged."""
    try:
        stat, key = file.stat(), str(file.absolute())
        stamp = [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        if known.get(key, [])[:3] != stamp:
            known[key] = [
                *stamp,
                *checked_size(file),
                hashlib.sha256(file.read_bytes()).hexdigest(),
            ]
    except OSError as error:
        raise ValueError(f"Cannot read {file}: {error.strerror}.") from None
    height, width, digest = known[key][3:]
    return (height, width), digest
