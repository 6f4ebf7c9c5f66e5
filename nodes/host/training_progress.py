"""A training run's progress, on its node."""

import logging
import time
from pathlib import Path

from torch import Tensor

from ...training.loop import Progress
from ...training.progress import TrainingCallback, describe, loss_plot
from .messages import show_text
from .runtime import ComfyRuntime

PLOT_SECONDS = 5


class NodeCallback(TrainingCallback):
    """Moves the bar, and shows the loss plot with the finish time, or a new sample."""

    def __init__(self) -> None:
        self.runtime = ComfyRuntime()
        self.next_plot = 0.0
        self.last: Progress | None = None

    def status(self, doing: str, done: int, total: int) -> None:
        self.runtime.report(done, total, None)

    def notice(self, text: str) -> None:
        logging.info("PonderWeaver: %s", text)
        show_text(text)

    def progress(self, progress: Progress, sample: Tensor | None) -> None:
        self.last, shown = progress, sample
        if sample is not None:
            logging.info("PonderWeaver: %s", describe(progress))
        elif time.monotonic() > self.next_plot:
            shown = loss_plot(progress.losses, progress.scores, describe(progress))
        if shown is not None:
            self.next_plot = time.monotonic() + PLOT_SECONDS
        self.runtime.report(progress.step, progress.steps, shown)

    def finish(
        self, file: Path, losses: list[float], scores: dict[int, float], cancelled: bool = False
    ) -> Tensor:
        """Show the step reached, the file and the final plot, and return the plot."""
        step = len(losses)
        plot = loss_plot(losses, scores, f"{file.name}, step {step}")
        ending, more = ("Cancelled", " Run again to continue.") if cancelled else ("Finished", "")
        self.notice(f"{ending} at step {step}. Wrote {file.parent.name}/{file.name}.{more}")
        # The page keeps the last preview on the node, in front of the node's output.
        self.runtime.report(step, step, plot)
        return plot
