import torch
from torch import Tensor


def normalise(points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Centre clouds (..., N, 3) on their mean and scale them into the unit sphere, in their own dtype.

    Returns the points, the centres (..., 3) and the scales (...). A cloud of one point keeps scale 1.
    """
    centre = points.mean(-2)
    points = points - centre.unsqueeze(-2)
    radius = points.norm(dim=-1).max(-1).values
    scale = torch.where(radius > 0, radius, 1)
    return points / scale[..., None, None], centre, scale
