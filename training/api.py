"""Training from Python and from the command line."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from accelerate import PartialState

from ..conditions.kinds import parse_kinds
from ..files.paths import user_path
from ..models.depth import DepthEstimator
from ..pipelines.arguments import checked
from ..pipelines.backbone import BackboneFiles
from ..pipelines.infinity import FILE_SETTINGS, backbone_files
from ..pipelines.preprocess import load_depth_model
from ..pipelines.runtime import choose_device
from .job import Job
from .progress import ProgressBars
from .recipe import Recipe
from .scaleweaver.job import AdapterJob


def job_beside(
    out: str | Path,
    data: str | Path,
    depth_model: str | Path | DepthEstimator | None = None,
    cache: str | Path | None = None,
    start_from: str | Path | None = None,
    **settings: Any,
) -> Job:
    """Return the job that writes `out` and keeps its state in `NAME.run`, on the best device."""
    out, data, settings = user_path(out), user_path(data), checked(Recipe, settings)
    if out.suffix != ".safetensors":
        raise ValueError(f"The output must end in .safetensors, and {out.name} does not.")
    if not data.exists():
        raise FileNotFoundError(f"There is no file or folder {data}.")
    device, folder = PartialState(cpu=choose_device().type == "cpu").device, out.with_suffix(".run")
    if isinstance(depth_model, str | Path):
        depth_model = load_depth_model(depth_model) if depth_model else None
    depth = depth_model.to(device) if depth_model else None
    start = user_path(start_from) if start_from else None
    return Job(data, out, folder, user_path(cache or folder / "cache"), settings, depth, start)


def train_adapter(
    model: str | Path | BackboneFiles,
    kinds: str | Sequence[str],
    data: str | Path,
    out: str | Path,
    *,
    recipe: str | None = "auto",
    low_memory: bool = False,
    **settings: Any,
) -> Path:
    """Train a ScaleWeaver adapter, or continue the run that made `out`. Return its file.

    `settings` are those of `backbone_files` and `job_beside`, and `Recipe`'s, such as `hours`.
    """
    named = {name: settings.pop(name) for name in FILE_SETTINGS if name in settings}
    listed = parse_kinds(kinds if isinstance(kinds, str) else ",".join(kinds))
    job = job_beside(out, data, **settings)
    run = AdapterJob(backbone_files(model, **named), listed, job, recipe or "auto", low_memory)
    return run.train(ProgressBars()).file
