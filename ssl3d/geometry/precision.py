"""Geometry is computed in float32, or in float64 if the points are."""

import torch
from torch import Tensor

PRODUCT_DTYPE = torch.bfloat16
"""Features of this type are coarse enough to be compared by products, which lose digits to cancellation."""


def precise_dtype(points: Tensor) -> torch.dtype:
    return torch.float64 if points.dtype == torch.float64 else torch.float32


def precise(points: Tensor) -> Tensor:
    return points.to(precise_dtype(points))


def by_products(features: Tensor) -> bool:
    """Return whether a GPU compares these `features` (B, N, D) by a matrix product, on tensor cores."""
    return features.dtype == PRODUCT_DTYPE and 16 <= features.shape[2] <= 256
