"""The number types that models are kept and run in."""

from dataclasses import dataclass

import torch

TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# These set the weights' type alone. int8, which only Infinity has, also multiplies in it.
EIGHT_BIT = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
PRECISIONS = ("auto", *TYPES, *EIGHT_BIT)
DEVICES_WITHOUT_8_BITS = ("mps",)
# On a CPU, a smaller model gains no time from bfloat16.
LARGE_MODEL_BYTES = 256 << 20


@dataclass(frozen=True)
class Precision:
    """`storage` is the type of the blocks' large matrices, and `compute` that of their inputs."""

    compute: torch.dtype = torch.float32
    storage: torch.dtype = torch.float32

    @classmethod
    def named(cls, name: str, best: torch.dtype) -> "Precision":
        """Return one of `PRECISIONS`, given the type that the device computes best in."""
        if name not in PRECISIONS:
            raise ValueError(f"Unknown precision {name!r}; use one of {', '.join(PRECISIONS)}.")
        compute = TYPES.get(name, best)
        return cls(compute, EIGHT_BIT.get(name, compute))

    def on(self, device: torch.device) -> "Precision":
        """Return this precision, with 16-bit weights on a device that has no 8-bit ones."""
        if self.storage.itemsize > 1 or device.type not in DEVICES_WITHOUT_8_BITS:
            return self
        half = self.compute if self.compute.itemsize == 2 else torch.float16
        return Precision(self.compute, half)

    @property
    def wide(self) -> torch.dtype:
        """The type for parts whose activations can overflow float16."""
        return torch.float32 if self.compute == torch.float16 else self.compute


FULL = Precision()


def cpu_has_bf16() -> bool:
    """Tell whether this CPU multiplies in bfloat16. Others emulate it, many times slower."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def best_type(device: torch.device, model_bytes: float = 0) -> torch.dtype:
    """Return the type that a device computes best in. On a CPU it depends on the model's size."""
    if device.type == "cpu" and model_bytes >= LARGE_MODEL_BYTES and cpu_has_bf16():
        return torch.bfloat16
    if device.type != "cuda":
        return torch.float32
    return (
        torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    )


def training_type(device: torch.device) -> torch.dtype:
    """Return the type to train in. Gradients would underflow in float16."""
    return Precision(best_type(device)).wide
