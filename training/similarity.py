"""Structural similarity. It needs torchmetrics, which only the extra `evaluate` installs."""

from torch import Tensor
from torchmetrics.functional.image import structural_similarity_index_measure


def ssim(images: Tensor, truths: Tensor) -> float:
    """Return the mean structural similarity."""
    return float(structural_similarity_index_measure(images, truths, data_range=1.0))
