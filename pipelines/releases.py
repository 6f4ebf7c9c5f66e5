"""The released Infinity models, and finding the files that go with a transformer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ..files.checkpoints import ModelFileError, read_checkpoint
from ..files.downloads import Report, obtain
from ..files.folders import Download, Missing, ModelFolder, pretrained_folder
from ..models.infinity.schedule import BUDGETS
from ..models.scaleweaver.adapter import FORMAT, adapter_config
from .backbone import BackboneFiles

AUTO = "auto"
REPOSITORY = "FoundationVision/Infinity"

# A size is the model's parameter count in float32.
VAE_D32_REG = Download(
    REPOSITORY,
    "infinity_vae_d32reg.pth",
    size="about 0.4 GB",
    aliases=("infinity_vae_d32_reg.pth",),  # As the authors' scripts spell it.
)
VAE_PATCHIFY = Download(REPOSITORY, "infinity_vae_d56_f8_14_patchify.pth", size="about 0.3 GB")
VAE_BY_BITS = {32: VAE_D32_REG, 56: VAE_PATCHIFY}
TEXT_ENCODER = Download(
    "google/flan-t5-xl",
    "flan-t5-xl",
    ("config.json", "*token*.json", "spiece.model", "*.safetensors", "*.safetensors.index.json"),
    size="at most 11.4 GB",
    unused=("decoder.", "lm_head."),
)


class Release(NamedTuple):
    """A transformer, its bits per token, its trained budget, and a VAE that only seems to fit."""

    download: Download
    bits: int
    budget: str
    wrong_vae: str = ""


RELEASES = (
    Release(
        Download(REPOSITORY, "infinity_2b_reg.pth", size="about 8.8 GB"),
        32,
        "1M",
        "infinity_vae_d32",
    ),
    Release(Download(REPOSITORY, "infinity_8b_weights", size="about 33.5 GB"), 56, "1M"),
    Release(Download(REPOSITORY, "infinity_8b_512x512_weights", size="about 33.5 GB"), 56, "0.25M"),
)


@dataclass(frozen=True)
class FileResolver:
    """Finds a backbone's files. With `may_download`, it downloads every missing released one."""

    weights: ModelFolder
    text_encoders: ModelFolder
    may_download: bool = False
    report: Report | None = None

    @classmethod
    def around(cls, folder: Path, may_download: bool = False) -> "FileResolver":
        """Look in one folder, or for the text encoder also where ComfyUI would keep it."""
        encoders = pretrained_folder([folder, folder.parent / "text_encoders"])
        return cls(ModelFolder([folder]), encoders, may_download)

    def files(
        self,
        transformer: Path | Missing,
        vae: Path | Missing | None,
        text_encoder: Path | Missing | None,
        budget: str = AUTO,
    ) -> BackboneFiles:
        """Return all of a backbone's files, from the transformer's metadata or its release."""
        path = transformer.path if isinstance(transformer, Missing) else transformer
        release = next(
            (r for r in RELEASES if path.stem.lower().startswith(Path(r.download.name).stem)), None
        )
        if release and path.name == release.download.name and not release.download.is_at(path):
            transformer = Missing(release.download, path.parent)
            settings, bits = {}, release.bits
        else:
            checkpoint = read_checkpoint(path)
            settings, bits = checkpoint.settings, checkpoint.tensor("word_embed.weight", 2).shape[1]
        if budget == AUTO:
            budget = settings.get("budget") or (release.budget if release else AUTO)
        if budget not in BUDGETS:
            raise ModelFileError(
                f"Nothing in {path.name} tells the pixel budget that it was trained at. Set "
                f"the budget to one of {', '.join(BUDGETS)}; the 2B and the 8B use 1M."
            )
        if isinstance(vae, Path) and release and vae.stem.lower() == release.wrong_vae:
            raise ModelFileError(
                f"{vae.name} has the right shapes for {path.name} but would give wrong "
                f"images. Use {VAE_BY_BITS[bits].name}."
            )
        vae = vae or _beside(path, settings.get("vae"))
        if vae is None and bits not in VAE_BY_BITS:
            raise ModelFileError(f"No released VAE fits {path.name}. Choose its VAE.")
        text_encoder = text_encoder or _beside(path, settings.get("text_encoder"))
        models = [
            transformer,
            vae or self.weights.find(VAE_BY_BITS[bits]),
            text_encoder or self.text_encoders.find(TEXT_ENCODER),
        ]
        if self.may_download:
            models = [
                replace(x, may_download=True) if isinstance(x, Missing) else x for x in models
            ]
        transformer, vae, text_encoder = obtain(models, self.report)
        return BackboneFiles(transformer, vae, text_encoder, budget)


def _beside(transformer: Path, name: str | None) -> Path | None:
    """Return the neighbour that a file's metadata names. A name cannot lead out of the folder."""
    neighbours = transformer.parent.iterdir() if name else ()
    return next((path for path in neighbours if path.name == name), None)


def find_adapter(kind: str, named: Sequence[Path], transformer: Path) -> Path:
    """Return the one adapter of a kind, among those named or else those near the transformer."""
    folder = transformer.absolute().parent
    nearby = ModelFolder([folder, folder.parent / "scaleweaver"], (), (".safetensors",))
    found, skipped, kinds = [], [], set[str]()
    for path in named or nearby.entries().values():
        try:
            checkpoint = read_checkpoint(path)
            is_adapter = named or checkpoint.settings.get("format") == FORMAT
            kinds.update(own := adapter_config(checkpoint).kinds if is_adapter else ())
            if kind in own:
                found.append(path)
        # A file that the user did not name may be damaged in any way, or from a later release.
        except (ValueError, OSError, LookupError, TypeError, AttributeError) as error:
            if named:
                raise
            skipped.append(f"\nSkipped {path.name}: {error}")
    if len(found) != 1:
        advice = f"Found {len(found)} {kind} adapters. Name exactly one by its file (--adapter)."
        if kinds and not found:
            advice += f" Those {'named' if named else 'nearby'} read {', '.join(sorted(kinds))}."
        raise ModelFileError(advice + "".join(skipped))
    return found[0]
