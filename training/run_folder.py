"""A run's folder: its lock, its stored settings, and its claim on the output file."""

import contextlib
import json
import shutil
import uuid
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from accelerate import PartialState
from filelock import FileLock, Timeout

from ..conditions.maps import logger
from ..files.atomic import replacing
from ..files.checkpoints import read_checkpoint

# Settings that may change between two sittings of one run.
FREE_SETTINGS = ("steps", "hours", "learning_rate", "micro_batch", "save_every", "bfloat16")


class RunFolder:
    """Keeps one run from changing another's state, or a model that it did not write."""

    def __init__(self, path: Path, out: Path) -> None:
        self.path, self.out = path, out
        self.state, self.settings = path / "state.pt", path / "settings.json"

    @cached_property
    def saved(self) -> dict[str, Any]:
        """The settings of the run that is to continue; none for a new one."""
        if not self.state.exists():
            return {}
        try:
            saved = dict(json.loads(self.settings.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise ValueError(
                f"{self.settings} is missing or damaged, so this run cannot continue. Train under "
                "another name, starting from the model that it wrote last."
            ) from error
        if "run" not in saved:  # Version 1.
            saved |= {
                "name": "paper",
                "held_out": 0,
                "repeats": False,
                "start_from": "",
                "data_v1": saved.pop("data"),
            }
            saved |= {"kinds": [saved["kind"]]} if "kind" in saved else {}
        return saved

    @cached_property
    def id(self) -> str:
        """What the run writes into its output, to know it again."""
        return self.saved.get("run") or uuid.uuid4().hex

    def _owns_output(self) -> bool:
        try:
            return not self.out.exists() or read_checkpoint(self.out).settings.get("run") == self.id
        except ValueError:
            return False

    def check_output(self) -> None:
        """Refuse an output that some other run made."""
        if "data_v1" not in self.saved and not self._owns_output():
            raise ValueError(f"{self.out} exists, and is not this run's. Choose another name.")

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder, if the output is this run's to write."""
        self.check_output()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / f"process_{PartialState().process_index}.lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise ValueError(f"A run is at work in {self.path}. Choose another name.") from None
        try:
            yield
        finally:
            lock.release()

    def check(self, settings: dict[str, Any], data_v1: str) -> None:
        """Refuse settings that differ from those of the run that continues."""
        own = json.loads(json.dumps(settings))
        fixed = {k: x for k, x in (own | {"data_v1": data_v1}).items() if k not in FREE_SETTINGS}
        if changed := [
            k.removesuffix("_v1") for k, x in fixed.items() if self.saved.get(k, x) != x
        ]:
            raise ValueError(
                f"{self.path} holds a run that differs in {', '.join(changed)}. Choose another "
                "name, or the same settings to continue it."
            )

    def record(self, settings: dict[str, Any]) -> None:
        """Store the settings of a run that nothing has refused."""
        # Version 1 did not mark its output, so whatever has that name is kept.
        if "data_v1" in self.saved and self.out.exists():
            shutil.move(self.out, self.path / f"earlier_{self.out.name}")
        with replacing(self.settings) as partial:
            partial.write_text(json.dumps(settings | {"run": self.id}, indent=2))

    def export(self, save: Callable[..., None]) -> Path:
        """Write the model. If another has taken its name meanwhile, it goes in the run's folder."""
        target = self.out if self._owns_output() else self.path / self.out.name
        if target != self.out:
            logger.warning("%s is not this run's, so the model is in %s.", self.out, self.path)
        save(target, run=self.id)
        return target
