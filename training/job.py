"""A user's training run: its folder, its guard against other runs, and what it shows."""

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import PartialState
from filelock import FileLock, Timeout
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor, nn

from ..models.files import from_pillow, replacing, write_picture
from ..models.preprocess import Estimator
from .loop import Progress, train
from .recipe import Recipe

PLOT_SIZE, PLOT_MARGIN, PLOT_POINTS = (512, 288), 40, 200
# Settings that may change between two sittings of one run.
FREE_SETTINGS = ("steps", "save_every", "bfloat16")


class Watcher:
    """Is told how a run goes. Either method may raise, to cancel."""

    def status(self, doing: str, done: int, total: int) -> None:
        """Note the progress of the work before training."""

    def progress(self, progress: Progress, sample: Tensor | None) -> None:
        """Note a finished step, and the sample picture if one was drawn after it."""


class Outcome(NamedTuple):
    """Every step's loss, and the finished weights' sample: a condition beside its picture."""

    losses: list[float]
    sample: Tensor | None


@dataclass(frozen=True)
class Job:
    """`out` is the file to make. `folder` holds the run's state, samples and loss plot."""

    data: Path
    out: Path
    folder: Path
    cache: Path
    recipe: Recipe
    depth: Estimator | None = None

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the run's folder. Refuse an output that some other run made."""
        if self.out.exists() and not (self.folder / "state.pt").exists():
            raise ValueError(f"{self.out} exists, and is not this run's. Choose another name.")
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder / f"process_{PartialState().process_index}.lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise ValueError(f"A run is at work in {self.folder}. Choose another name.") from None
        try:
            yield
        finally:
            lock.release()

    def _check_settings(self, identity: dict[str, Any]) -> None:
        recipe = {k: x for k, x in asdict(self.recipe).items() if k not in FREE_SETTINGS}
        own, file = json.loads(json.dumps(identity | recipe)), self.folder / "settings.json"
        if (self.folder / "state.pt").exists():
            saved = json.loads(file.read_bytes())
            if changed := [name for name in own if own[name] != saved.get(name)]:
                raise ValueError(
                    f"{self.folder} holds a run that differs in {', '.join(changed)}. Choose "
                    "another name, or the same settings to continue it."
                )
        elif PartialState().is_main_process:
            with replacing(file) as partial:
                partial.write_text(json.dumps(own, indent=2))

    def run(
        self,
        objective: nn.Module,
        optimizer: torch.optim.Optimizer,
        batch_at: Callable[[int], Any],
        identity: dict[str, Any],
        save: Callable[[Path], None],
        sample: Callable[[], Tensor],
        watcher: Watcher,
    ) -> Outcome:
        """Train. Each saved state also gets a loss plot and a sample in the run's folder."""
        self._check_settings(identity)

        def report(progress: Progress) -> None:
            picture = None
            if progress.saved:
                picture = sample()
                write_picture(self.folder / f"sample_{progress.step:06}.png", picture[0])
                write_picture(self.folder / "loss.png", loss_plot(progress.losses)[0])
            watcher.progress(progress, picture)

        losses = train(
            objective, optimizer, batch_at, self.recipe, self.folder / "state.pt", report
        )
        if not PartialState().is_main_process:
            return Outcome(losses, None)
        save(self.out)
        return Outcome(losses, sample())


def describe(progress: Progress) -> str:
    """Return one line on a run, with the time at which it should finish."""
    finish = datetime.now() + timedelta(seconds=progress.seconds_left)
    loss = np.mean(progress.losses[-50:])
    return (
        f"step {progress.step}/{progress.steps}, loss {loss:.4f}, finishes {finish:%a %d %b %H:%M}"
    )


def loss_plot(losses: list[float], title: str = "loss") -> Tensor:
    """Return a picture of the loss, averaged over runs of steps."""
    means = np.array(
        [x.mean() for x in np.array_split(np.array(losses), min(len(losses), PLOT_POINTS))]
    )
    (width, height), margin = PLOT_SIZE, PLOT_MARGIN
    across = np.linspace(margin + 10, width - 10, len(means))
    down = height - margin - (means - means.min()) / (np.ptp(means) or 1) * (height - 2 * margin)
    image = Image.new("RGB", PLOT_SIZE, "white")
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(14)
    pen.line(list(zip(across, down, strict=True)), "navy", 2)
    pen.text((width / 2, margin / 2), title, "black", font, anchor="mm")
    pen.text((4, margin), f"{means.max():.3f}", "black", font, anchor="lm")
    pen.text((4, height - margin), f"{means.min():.3f}", "black", font, anchor="lm")
    pen.text((width - 10, height - margin / 2), f"step {len(losses)}", "black", font, anchor="rm")
    return from_pillow(image)
