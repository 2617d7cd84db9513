"""Which points of a cloud hide which others."""

import math

from torch import Tensor

_POINTS_PER_PIXEL = 8


def depth_behind_front(points: Tensor) -> Tensor:
    """Return how far (B, N) each point lies behind what a viewer far up the Z axis sees in its place.

    `points` (B, N, 3) lie in the unit sphere.
    """
    nearness, side = points[..., 2], math.ceil(math.sqrt(points.shape[1] / _POINTS_PER_PIXEL))
    row, column = ((points[..., :2] + 1) * side / 2).long().clamp(0, side - 1).unbind(-1)
    pixel = row * side + column
    front = points.new_full((len(points), side * side), -math.inf).scatter_reduce(1, pixel, nearness, "amax")
    return front.gather(1, pixel) - nearness
