"""Building frozen modules from weight files."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from ..files.checkpoints import Checkpoint, ModelFileError
from .ops import TORCH_OPS, Ops

Module = TypeVar("Module", bound=nn.Module)

# A file stays mapped only if a model uses this share of it unchanged. One tensor keeps all of it
# mapped, and Windows charges the whole mapping to the page file.
MIN_MAPPED_SHARE = 0.8


def weight_bytes(modules: Sequence[nn.Module]) -> int:
    """Return the size of modules' parameters."""
    return sum(parameter.nbytes for module in modules for parameter in module.parameters())


def load_module(
    build: Callable[[Ops], Module],
    checkpoint: Checkpoint,
    file_key: Callable[[str], str],
    storage: Callable[[str], torch.dtype],
    host: Ops,
    copy: bool = False,
) -> Module:
    """Build a frozen module from a checkpoint's tensors.

    `file_key` gives the file's name for each of the module's keys, and `storage` its type. A file
    that is used nearly whole and unchanged stays mapped, unless `copy` is set. Others are copied.
    """
    with torch.device("meta"):
        # A host's layers may have no weights to ask for their shapes.
        expected, module = build(TORCH_OPS).state_dict(), build(host)
    names = {key: file_key(key) for key in expected}
    for key, wanted in expected.items():
        if checkpoint.tensor(names[key]).shape != wanted.shape:
            raise checkpoint.misshapen(names[key], tuple(wanted.shape))
    integer = {}
    for key in (key for key in expected if storage(key) == torch.int8):
        layer = key.removesuffix(".weight")
        integer[key] = host.int8_linear(expected[key], expected.get(f"{layer}.bias"))
        module.set_submodule(layer, integer[key])
    # Further training replaces the pack's own files, which Windows forbids while they are mapped.
    copy = copy or "format" in checkpoint.settings

    def convert(file: Checkpoint) -> dict[str, Tensor]:
        found = {key: file.tensors[name] for key, name in names.items() if name in file.tensors}
        unchanged = sum(x.nbytes for key, x in found.items() if x.dtype == storage(key))
        release = copy or unchanged < MIN_MAPPED_SHARE * file.mapped_bytes
        return {
            key: integer[key].quantise(x) if key in integer else x.to(storage(key), copy=release)
            for key, x in found.items()
        }

    module.requires_grad_(False).load_state_dict(checkpoint.map_files(convert), assign=True)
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
    # Transformers leaves mapped whatever it need not convert. A model that differs in size from
    # its files converted much of them, or left much unread.
    files = list(folder.glob("*.safetensors")) or folder.glob("*.bin")
    sizes = weight_bytes([model]), sum(file.stat().st_size for file in files)
    if min(sizes) < MIN_MAPPED_SHARE * max(sizes):
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.clone()
    return model
