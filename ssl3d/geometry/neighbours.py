"""Exact neighbour searches. Distances are float32, or float64 if an input is.

Points that are not finite give valid indices of no meaning.
"""

import torch
from torch import Tensor

from ssl3d.geometry import operators


def nearest_neighbours(queries: Tensor, points: Tensor, k: int) -> Tensor:
    """Return the indices (B, Q, k) of the `points` (B, N, D) that are nearest to `queries` (B, Q, D).

    The nearest comes first. Of equally near points, the lower index does.
    """
    queries, points = _comparable(queries, points)
    if not 0 <= k <= points.shape[1]:
        raise ValueError(f"Cannot find {k} neighbours among {points.shape[1]} points.")
    return operators.nearest(queries, points, k, 0.0)[0]


def ball_neighbours(queries: Tensor, points: Tensor, radius: float, k: int) -> Tensor:
    """Return the lowest indices (B, Q, k) of `points` (B, N, D) within `radius` of `queries` (B, Q, D).

    A ball with fewer points is padded with its first.
    This is PointNet++'s ball query, except that an empty ball holds the nearest point, not point 0.
    """
    queries, points = _comparable(queries, points)
    count = points.shape[1]
    if k < 1 or count < 1 or not radius >= 0:
        raise ValueError(f"Cannot find {k} neighbours within a radius of {radius} among {count} points.")
    # All points in the ball tie at its radius, and ties go to the lower index.
    index, distances = operators.nearest(queries, points, min(k, count), radius * radius)
    first = index[..., :1]
    index = torch.where(distances <= radius * radius, index, first)
    return index if k <= count else torch.cat([index, first.expand(-1, -1, k - count)], 2)


def _comparable(queries: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    if not (queries.dim() == points.dim() == 3 and queries.shape[::2] == points.shape[::2]):
        raise ValueError(
            f"Queries (B, Q, D) and points (B, N, D) must agree in B and D, "
            f"but their shapes are {tuple(queries.shape)} and {tuple(points.shape)}."
        )
    if queries.device != points.device:
        raise ValueError(f"The queries are on {queries.device}, but the points are on {points.device}.")
    dtype = torch.promote_types(queries.dtype, points.dtype)
    return queries.detach().to(dtype), points.detach().to(dtype)
