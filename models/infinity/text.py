"""Prompts to T5 features."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...files.checkpoints import ModelFileError
from ..loading import load_pretrained

# No prompt this long fits in 512 tokens, and the tokenizer need not read the rest.
MAX_CHARACTERS = 65_536


class FusedT5Norm(nn.Module):
    """T5's norm in three kernels, where Transformers launches seven."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.weight, self.epsilon = original.weight, original.variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        normed = F.rms_norm(x.float(), x.shape[-1:], eps=self.epsilon)
        return self.weight * normed.to(self.weight.dtype)


# By the name of the Transformers class that each replaces. On a GPU, T5's time is its launches.
FUSED: dict[str, Callable[[Any], nn.Module]] = {
    "T5LayerNorm": FusedT5Norm,
    "NewGELUActivation": lambda _: nn.GELU("tanh"),
}


class TextEncoder(nn.Module):
    """A T5 encoder with its tokenizer."""

    def __init__(self, tokenizer: Any, encoder: nn.Module) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        self.encoder: Any = encoder
        for name, module in list(encoder.named_modules()):
            if fused := FUSED.get(type(module).__name__):
                encoder.set_submodule(name, fused(module))

    @classmethod
    def load(cls, folder: Path, dtype: torch.dtype) -> "TextEncoder":
        """Load a folder in the Transformers layout. Either 16-bit `dtype` gives float16.

        Transformers then keeps the `wo` layers, which would overflow, in float32. Infinity was
        trained on such features; in bfloat16 they are ten times further from float32's.
        """
        from transformers import AutoTokenizer, T5EncoderModel

        dtype = torch.float16 if dtype == torch.bfloat16 else dtype
        encoder = load_pretrained(T5EncoderModel, folder, dtype)
        # Transformers would make up an empty vocabulary.
        if not any((folder / name).is_file() for name in ("tokenizer.json", "spiece.model")):
            raise ModelFileError(f"{folder.name} has no tokenizer.json. Download the whole folder.")
        tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True)
        return cls(tokenizer, encoder).requires_grad_(False).eval()

    @property
    def width(self) -> int:
        """Channels per token."""
        return self.encoder.config.d_model

    def forward(self, prompts: list[str], limit: int) -> list[Tensor]:
        """Return each prompt's (tokens, width) features: its real tokens, `limit` at most."""
        tokens = self.tokenizer(
            [prompt[:MAX_CHARACTERS] for prompt in prompts],
            padding=True,
            truncation=True,
            max_length=limit,
            return_tensors="pt",
        )
        mask = tokens.attention_mask
        device = self.encoder.device
        features = self.encoder(tokens.input_ids.to(device), mask.to(device)).last_hidden_state
        return [row[:count] for row, count in zip(features.float(), mask.sum(1), strict=True)]
