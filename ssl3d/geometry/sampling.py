"""Choosing some of a cloud's points."""

import torch
from torch import Tensor

from ssl3d.geometry import operators


def farthest_points(points: Tensor, k: int) -> Tensor:
    """Return the distinct indices (B, k) of a farthest point sample of `points` (B, N, 3).

    It starts at point 0. Of equally far points it takes the lower index.
    Any prefix of the result is the sample of that size.
    """
    if points.dim() != 3 or points.shape[2] != 3:
        raise ValueError(f"Points must have the shape (B, N, 3), not {tuple(points.shape)}.")
    _check_count(points, k)
    return operators.farthest(points.detach(), k)


def random_indices(values: Tensor, k: int) -> Tensor:
    """Return distinct indices (B, k) into the second axis of `values` (B, N, ...), in random order."""
    if values.dim() < 2:
        raise ValueError(f"Values must have the shape (B, N, ...), not {tuple(values.shape)}.")
    _check_count(values, k)
    return torch.rand(values.shape[:2], device=values.device).argsort(1)[:, :k]


def _check_count(values: Tensor, k: int) -> None:
    if not 0 <= k <= values.shape[1]:
        raise ValueError(f"Cannot choose {k} of {values.shape[1]} points.")
