"""Reading weight files, memory-mapped, into modules; and writing them."""

import json
import pickle
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from .atomic import replacing
from .host import STANDALONE, Host

Module = TypeVar("Module", bound=nn.Module)

SHARD_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
# Where training checkpoints keep their state dict.
NESTINGS = ("trainer", "gpt_fsdp", "gpt_wo_ddp", "vae")
METADATA_KEY = "ponderweaver"


class ModelFileError(ValueError):
    """A model file that cannot be used. The message names the file and the remedy."""


@dataclass(frozen=True)
class Checkpoint:
    """A file's tensors, unread until used, and the settings that PonderWeaver stored with them."""

    name: str
    tensors: dict[str, Tensor]
    settings: dict[str, Any] = field(default_factory=dict)

    def tensor(self, key: str, axes: int | None = None) -> Tensor:
        """Return a tensor that must be there."""
        if key not in self.tensors:
            raise ModelFileError(
                f"{self.name} has no tensor {key}. It is incomplete, or another kind of model: "
                "choose the right file, or download it again."
            )
        tensor = self.tensors[key]
        if axes is not None and tensor.ndim != axes:
            raise self.misshapen(key, f"{axes} axes")
        return tensor

    def count(self, pattern: str) -> int:
        """Return one more than the highest index that `pattern` captures at the start of a key."""
        found = (re.match(pattern, key) for key in self.tensors)
        return max((int(match[1]) + 1 for match in found if match), default=0)

    def misshapen(self, key: str, wanted: object) -> ModelFileError:
        """Return the error for a tensor of the wrong shape."""
        return ModelFileError(
            f"In {self.name}, {key} has shape {tuple(self.tensors[key].shape)} where the other "
            f"tensors call for {wanted}. Download the file again."
        )

    def require_format(self, name: str, version: int) -> None:
        """Refuse a file that is not of this format, or that a later release wrote."""
        if self.settings.get("format") != name:
            raise ModelFileError(f"{self.name} is not a {name}. Choose another file.")
        if self.settings["version"] > version:
            raise ModelFileError(
                f"{self.name} has format version {self.settings['version']}, and this release "
                f"reads up to {version}. Update PonderWeaver."
            )


def read_checkpoint(path: Path) -> Checkpoint:
    """Open a safetensors file, a torch pickle, or a folder of shards with an index."""
    if path.is_dir():
        return _read_shards(path)
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise ModelFileError(f"{path.name} is a Git LFS pointer. Download the file itself.")
    try:
        return (
            _read_safetensors(path) if path.suffix.lower() == ".safetensors" else _read_pickle(path)
        )
    except pickle.UnpicklingError as error:
        raise ModelFileError(
            f"{path.name} holds more than tensors and could run code, so it was not loaded. "
            "Use the published file, or a safetensors copy."
        ) from error
    except (SafetensorError, RuntimeError, EOFError, OSError) as error:
        raise ModelFileError(
            f"{path.name} is empty, cut short or not a model file, or could not be mapped into "
            f"memory. Download it again, unless this says otherwise: {str(error)[:200]}"
        ) from error


def _read_safetensors(path: Path) -> Checkpoint:
    with safe_open(path, framework="pt") as file:
        settings = json.loads((file.metadata() or {}).get(METADATA_KEY, "{}"))
        return Checkpoint(path.name, {key: file.get_tensor(key) for key in file.keys()}, settings)  # noqa: SIM118


def _read_pickle(path: Path) -> Checkpoint:
    state = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    if not isinstance(state, dict):
        raise ModelFileError(f"{path.name} holds no named tensors. Choose another file.")
    for nesting in NESTINGS:
        if isinstance(state.get(nesting), dict):
            state = state[nesting]
    return Checkpoint(path.name, {k: v for k, v in state.items() if isinstance(v, Tensor)})


def _read_shards(folder: Path) -> Checkpoint:
    index = next((folder / name for name in SHARD_INDEXES if (folder / name).is_file()), None)
    if index is None:
        raise ModelFileError(f"{folder.name} has no {SHARD_INDEXES[0]}. Download the whole folder.")
    tensors: dict[str, Tensor] = {}
    for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values())):
        if Path(shard).name != shard or not (folder / shard).is_file():
            raise ModelFileError(
                f"{folder.name} lacks the shard {shard}. Download the whole folder."
            )
        tensors |= read_checkpoint(folder / shard).tensors
    return Checkpoint(folder.name, tensors)


def load_module(
    build: Callable[[Host], Module],
    checkpoint: Checkpoint,
    file_key: Callable[[str], str],
    storage: Callable[[str], torch.dtype],
    host: Host,
) -> Module:
    """Build a frozen module around a checkpoint's tensors, copying only those that change type.

    `file_key` gives the file's name for each of the module's keys, and `storage` its type.
    """
    with torch.device("meta"):
        # A host's layers may have no weights to ask for their shapes.
        expected, module = build(STANDALONE).state_dict(), build(host)
    for key, wanted in expected.items():
        if checkpoint.tensor(file_key(key)).shape != wanted.shape:
            raise checkpoint.misshapen(file_key(key), tuple(wanted.shape))
    # Further training replaces the pack's own files, which Windows forbids while they are mapped.
    copy = "format" in checkpoint.settings
    state = {key: checkpoint.tensors[file_key(key)].to(storage(key), copy=copy) for key in expected}
    module.requires_grad_(False).load_state_dict(state, assign=True)
    return module.eval()


def load_pretrained(model_class: Any, folder: Path, dtype: torch.dtype) -> nn.Module:
    """Load a folder in the Transformers layout, which would leave missing weights random."""
    try:
        model, report = model_class.from_pretrained(
            folder, dtype=dtype, local_files_only=True, output_loading_info=True
        )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise ModelFileError(
            f"{folder.name} is not a whole {model_class.__name__}, with its config.json and its "
            f"weights. Download the folder again. ({error})"
        ) from error
    if report["missing_keys"]:
        raise ModelFileError(
            f"{folder.name} has no tensor {min(report['missing_keys'])}, so it is not a whole "
            f"{model_class.__name__}. Choose another folder."
        )
    return model


def write_checkpoint(
    path: Path, tensors: Mapping[str, Tensor], settings: Mapping[str, Any]
) -> None:
    """Write a safetensors file, whole or not at all."""
    plain = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    with replacing(path) as partial:
        save_file(plain, partial, {METADATA_KEY: json.dumps(settings)})
