"""ComfyUI's model folders, and what each loader offers from them."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import comfy.model_management as management
import comfy.utils
import folder_paths

from ... import demo
from ...files.downloads import obtain
from ...files.folders import DOWNLOAD, Download, Missing, ModelFolder, pretrained_folder
from ...models import depth
from ...models.pixelponder import loading
from ...pipelines import releases
from .messages import show_text

OWN_FOLDERS = ("infinity", "scaleweaver", "pixelponder", "depth_anything")


def register() -> None:
    """Create the pack's model folders, after any from extra_model_paths.yaml."""
    for name in OWN_FOLDERS:
        folder_paths.add_model_folder_path(name, str(Path(folder_paths.models_dir) / name))
    for name in (*OWN_FOLDERS, "text_encoders"):
        with contextlib.suppress(OSError):  # A read-only `models` still serves.
            (Path(folder_paths.models_dir) / name).mkdir(parents=True, exist_ok=True)


def report_download(text: str, done: int, total: int) -> None:
    """Show a download on the running node, and stop it if the user has cancelled."""
    management.throw_exception_if_processing_interrupted()
    comfy.utils.ProgressBar(max(total, 1)).update_absolute(done)
    show_text(text)


@dataclass(frozen=True)
class Choices:
    """One dropdown: the pack's demo files, the user's files, and the releases."""

    folder: str
    demos: Mapping[str, str] = field(default_factory=dict)
    downloads: Sequence[Download] = ()
    layout: Callable[[list[Path]], ModelFolder] = ModelFolder
    lists: Callable[[str], bool] = lambda _: True

    @property
    def models(self) -> ModelFolder:
        """The folders as they are configured now."""
        return self.layout([Path(path) for path in folder_paths.get_folder_paths(self.folder)])

    def options(self) -> list[str]:
        """Return the choices. A release is listed even if missing, and again as a download."""
        own = [name for name, path in self.models.entries().items() if self.lists(path.name)]
        released = [name for x in self.downloads for name in (x.name, x.choice) if name not in own]
        return [*own, *self.demos, *released]

    def find(self, choice: str) -> Path | Missing:
        """Return a choice's file, or the release that is missing."""
        if choice in self.demos:
            return demo.FOLDER / self.demos[choice]
        return self.models.choose(choice, self.downloads)

    def path(self, choice: str) -> Path:
        """Return a choice's file, downloading it if the choice says so."""
        return obtain([self.find(choice)], report_download)[0]

    def stamp(self, *choices: str | None) -> str:
        """Return what changes when a chosen file does; for no choices, when any file does."""
        entries = self.models.entries()
        names = [choice.removesuffix(DOWNLOAD) for choice in choices if choice] or list(entries)
        paths = [demo.FOLDER / self.demos[name] for name in names if name in self.demos]
        paths += [path for name, path in entries.items() if name in names or path.name in names]
        files = [file for path in paths for file in (path.iterdir() if path.is_dir() else [path])]
        stats = [(file.name, file.stat()) for file in sorted(files) if file.is_file()]
        return repr([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats])


def _is_vae(name: str) -> bool:
    return "vae" in name.lower()


TRANSFORMERS = Choices(
    "infinity",
    {demo.NAME: demo.TRANSFORMER},
    [release.download for release in releases.RELEASES],
    lists=lambda name: not _is_vae(name),
)
VAES = Choices("infinity", downloads=list(releases.VAE_BY_BITS.values()), lists=_is_vae)
TEXT_ENCODERS = Choices(
    "text_encoders", downloads=[releases.TEXT_ENCODER], layout=pretrained_folder
)
ADAPTERS = Choices(
    "scaleweaver", {f"{demo.NAME} {kind}": demo.adapter_file(kind) for kind in demo.ADAPTER_KINDS}
)
CONTROL_NETS = Choices("pixelponder", {demo.NAME: demo.CONTROL_NET}, [loading.RELEASE])
DEPTH_MODELS = Choices(
    "depth_anything", {demo.NAME: demo.DEPTH}, [depth.RELEASE], pretrained_folder
)
FLUXES = Choices("diffusion_models", {demo.NAME: demo.FLUX})
