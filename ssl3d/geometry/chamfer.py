"""The Chamfer distance between two clouds."""

import math

from torch import Tensor

from ssl3d.geometry.grouping import take
from ssl3d.geometry.neighbours import nearest_neighbours
from ssl3d.geometry.precision import precise

_PAIRS_OF_A_PATCH = 64 * 64
"""On a GPU, up to this many pairs are simply all measured, which compiles to one reduction."""


def chamfer(first: Tensor, second: Tensor) -> Tensor:
    """Return the Chamfer distance (...) between clouds (..., N, 3) and (..., M, 3).

    It is the mean squared distance to the nearest point of the other cloud, summed over both directions.
    """
    shapes = tuple(first.shape), tuple(second.shape)
    if any(len(shape) < 2 or shape[-2] == 0 for shape in shapes) or shapes[0][:-2] != shapes[1][:-2]:
        raise ValueError(f"Clouds must have the shapes (..., N, 3) and (..., M, 3), not {shapes}.")
    first, second = precise(first), precise(second)
    if first.is_cuda and first.shape[-2] * second.shape[-2] <= _PAIRS_OF_A_PATCH:
        distances = (first.unsqueeze(-2) - second.unsqueeze(-3)).square().sum(-1)
        # min, never amin: compiled for a GPU, amin gives NaN gradients.
        return distances.min(-1).values.mean(-1) + distances.min(-2).values.mean(-1)
    batch = first.shape[:-2]
    first, second = (cloud.reshape(math.prod(batch), *cloud.shape[-2:]) for cloud in (first, second))
    return (_to_nearest(first, second) + _to_nearest(second, first)).view(batch)


def _to_nearest(queries: Tensor, points: Tensor) -> Tensor:
    nearest = take(points, nearest_neighbours(queries, points, 1).squeeze(2))
    return (queries - nearest).square().sum((1, 2)) / queries.shape[1]
