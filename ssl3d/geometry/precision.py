"""Geometry is computed in float32, or in float64 if the points are."""

import torch
from torch import Tensor


def precise_dtype(points: Tensor) -> torch.dtype:
    return torch.float64 if points.dtype == torch.float64 else torch.float32


def precise(points: Tensor) -> Tensor:
    return points.to(precise_dtype(points))
