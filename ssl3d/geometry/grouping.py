"""Moving values between points, neighbourhoods and patches."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl3d.geometry.neighbours import nearest_neighbours
from ssl3d.geometry.precision import precise
from ssl3d.geometry.sampling import farthest_points


class Patches(NamedTuple):
    centres: Tensor
    """The centre (B, G, 3) of each patch."""
    points: Tensor
    """The points (B, G, K, C), with coordinates relative to the centres, and then any other channels."""

    def select(self, index: Tensor) -> "Patches":
        """Return the patches at `index` (B, S)."""
        return Patches(take(self.centres, index), take(self.points, index))

    def cloud(self) -> Tensor:
        """Return all points (B, G·K, C) in their place. A point that patches share appears once for each."""
        return (self.points + _offsets(self.centres, self.points)).flatten(1, 2)


def _offsets(centres: Tensor, patches: Tensor) -> Tensor:
    """Return `centres` (B, G, 3) as (B, G, 1, C), which moves the coordinates of `patches` alone."""
    others = patches.shape[-1] - 3
    return (F.pad(centres, (0, others)) if others else centres).unsqueeze(2)


def xyz(clouds: Tensor) -> Tensor:
    """Return the coordinates (..., 3), which are the first channels of `clouds` (..., C)."""
    return clouds if clouds.shape[-1] == 3 else clouds[..., :3].contiguous()


def take(values: Tensor, index: Tensor) -> Tensor:
    """Return each cloud's `values` (B, N, ...) at its own `index` (B, *S), as (B, *S, ...)."""
    if values.dim() < 2 or index.shape[:1] != values.shape[:1]:
        raise ValueError(
            f"Values (B, N, ...) and their index (B, ...) must agree in B, "
            f"but their shapes are {tuple(values.shape)} and {tuple(index.shape)}."
        )
    clouds, count = values.shape[:2]
    starts = torch.arange(clouds, device=values.device).view(clouds, *[1] * (index.dim() - 1)) * count
    # Plain indexing is slower, and its backward adds in a random order on several CPU threads.
    rows = values.flatten(0, 1).index_select(0, (index + starts).flatten())
    return rows.view(*index.shape, *values.shape[2:])


def make_patches(clouds: Tensor, count: int, size: int) -> Patches:
    """Cut `clouds` (B, N, C) into patches: the `size` nearest points of each of `count` farthest points."""
    points = xyz(clouds)
    centres = take(points, farthest_points(points, count))
    return Patches(
        centres, take(clouds, nearest_neighbours(centres, points, size)) - _offsets(centres, clouds)
    )


def interpolate(queries: Tensor, points: Tensor, features: Tensor) -> Tensor:
    """Carry the `features` (B, N, C) of `points` (B, N, 3) over to `queries` (B, Q, 3), as (B, Q, C).

    Each query takes the mean of its three nearest points, weighted by 1 / d².
    """
    if features.dim() != 3 or features.shape[:2] != points.shape[:2] or points.shape[1] == 0:
        raise ValueError(f"Features {tuple(features.shape)} do not belong to points {tuple(points.shape)}.")
    index = nearest_neighbours(queries, points, min(3, points.shape[1]))
    weights = 1 / ((take(precise(points), index) - queries.unsqueeze(2)).square().sum(-1) + 1e-8)
    weights = weights / weights.sum(-1, keepdim=True)
    return (take(features, index) * weights.unsqueeze(-1).to(features.dtype)).sum(2, dtype=features.dtype)
