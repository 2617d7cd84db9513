"""Bringing clouds into the unit sphere."""

import torch
from torch import Tensor

from ssl3d.geometry.precision import precise


def normalise(points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Centre clouds (..., N, 3) on their mean and scale them into the unit sphere, in their own dtype.

    Returns the points, the centres (..., 3) and the scales (...). A cloud of one point keeps scale 1.
    """
    if points.dim() < 2 or points.shape[-2] == 0:
        raise ValueError(f"Clouds must have the shape (..., N, 3) with N > 0, not {tuple(points.shape)}.")
    dtype = points.dtype if points.is_floating_point() else torch.float32
    # Measured from one of its own points, a cloud far from the origin loses no digits in the mean.
    anchor = precise(points[..., :1, :])
    points = points - anchor
    offset = points.mean(-2, keepdim=True)
    points = points - offset
    radius = points.norm(dim=-1).max(-1).values
    scale = torch.where(radius > 0, radius, 1)
    return (
        (points / scale[..., None, None]).to(dtype),
        (anchor + offset).squeeze(-2).to(dtype),
        scale.to(dtype),
    )
