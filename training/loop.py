"""The one training loop."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from torch import nn

STATE_VERSION = 1


@dataclass(frozen=True)
class Recipe:
    """How long and how to train. The defaults are ScaleWeaver's Table 6 and Table 7.

    The rate rises over `warmup` steps, and falls to zero over the last `decay` share of the run.
    """

    steps: int = 24_000
    batch_size: int = 8
    learning_rate: float = 5e-5
    betas: tuple[float, float] = (0.9, 0.97)
    clip: float = 5.0
    precision: str = "bf16"
    warmup: int = 0
    decay: float = 0.0
    seed: int = 0
    save_every: int = 200

    def rate_factor(self, step: int) -> float:
        """Return the share of the full learning rate that a step uses."""
        falling = (self.steps - step) / (self.steps * self.decay) if self.decay else 1
        return min(1, (step + 1) / (self.warmup + 1), falling)


class Progress(NamedTuple):
    """A finished step, counted from 1."""

    step: int
    steps: int
    loss: float
    seconds_left: float


def train(
    objective: nn.Module,
    optimizer: torch.optim.Optimizer,
    batch_at: Callable[[int], Any],
    recipe: Recipe,
    state_file: Path,
    report: Callable[[Progress], None] = lambda _: None,
) -> None:
    """Minimise `objective(batch_at(index))`, continuing from `state_file` if it exists.

    Every batch has its own index and its own torch seed, so a resumed run repeats an unbroken one.
    """
    accelerator = Accelerator(mixed_precision=recipe.precision)
    rates = [group["lr"] for group in optimizer.param_groups]
    model, stepper = accelerator.prepare(objective, optimizer)
    trained = {name: p for name, p in objective.named_parameters() if p.requires_grad}
    first = _resume(state_file, trained, optimizer) if state_file.exists() else 0
    began = time.monotonic()
    for step in range(first, recipe.steps):
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * recipe.rate_factor(step)
        index = step * accelerator.num_processes + accelerator.process_index
        torch.manual_seed(hash((recipe.seed, index)) % 2**32)
        loss = model(batch_at(index))
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(trained.values(), recipe.clip)
        value = accelerator.reduce(loss.detach(), "mean").item()
        if not math.isfinite(value):
            raise FloatingPointError(
                f"The loss is {value} at step {step + 1}. {state_file} keeps the last saved state."
            )
        stepper.step()
        stepper.zero_grad()
        done = step + 1
        if accelerator.is_main_process:
            if done % recipe.save_every == 0 or done == recipe.steps:
                _save(state_file, trained, optimizer, done)
            pace = (time.monotonic() - began) / (done - first)
            report(Progress(done, recipe.steps, value, pace * (recipe.steps - done)))
    accelerator.unwrap_model(model, keep_fp32_wrapper=False)


def _save(
    file: Path, trained: dict[str, nn.Parameter], optimizer: torch.optim.Optimizer, step: int
) -> None:
    state = {
        "format_version": STATE_VERSION,
        "step": step,
        "weights": {name: parameter.detach() for name, parameter in trained.items()},
        "optimizer": optimizer.state_dict(),
    }
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(file.name + ".partial")
    torch.save(state, partial)
    partial.replace(file)


def _resume(file: Path, trained: dict[str, nn.Parameter], optimizer: torch.optim.Optimizer) -> int:
    state = torch.load(file, map_location="cpu", weights_only=True)
    saved = {name: tensor.shape for name, tensor in state["weights"].items()}
    if saved != {name: parameter.shape for name, parameter in trained.items()}:
        raise ValueError(f"{file} holds the training state of another model.")
    with torch.no_grad():
        for name, parameter in trained.items():
            parameter.copy_(state["weights"][name])
    optimizer.load_state_dict(state["optimizer"])
    return state["step"]
