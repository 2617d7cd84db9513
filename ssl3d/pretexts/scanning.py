"""What a scanner misses of a shape. Each function marks the points (B, N) that go, in `points` (B, N, 3)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl3d.geometry import depth_behind_front, take

_HOLES, _WIDEST_HOLE = 4, 0.3
_SEEN_DEPTH = 0.15
"""How far behind the front a point can lie and still belong to it, as on a slanted surface."""


def beyond_a_plane(points: Tensor, most: float) -> Tensor:
    """Mark a slice off a random side, up to the share `most` of the cloud's extent."""
    heights = (_draw(points, 1, 3).normal_() @ points.mT).squeeze(1)
    low, high = heights.aminmax(dim=1, keepdim=True)
    return heights > high.lerp(low, _draw(points, 1).uniform_(0, most))


def out_of_sight(points: Tensor, chance: float) -> Tensor:
    """With that `chance`, mark what a far viewer in a random direction cannot see."""
    towards, other = F.normalize(_draw(points, 2, 3).normal_(), dim=-1).unbind(1)
    across = F.normalize(torch.linalg.cross(towards, other))
    frame = torch.stack([across, torch.linalg.cross(towards, across), towards], -1)
    return (depth_behind_front(points @ frame) > _SEEN_DEPTH) & (_draw(points, 1).uniform_() < chance)


def in_holes(points: Tensor, chance: float) -> Tensor:
    """With that `chance`, mark a few balls about random points."""
    middles = take(points, torch.randint(points.shape[1], (len(points), _HOLES), device=points.device))
    is_inside = torch.cdist(middles, points) < _draw(points, _HOLES, 1).uniform_(0, _WIDEST_HOLE)
    return is_inside.any(1) & (_draw(points, 1).uniform_() < chance)


def draw_from_rest(is_gone: Tensor, count: int) -> Tensor:
    """Return random indices (B, count) of points that are not gone. They repeat only where too few remain."""
    # One order serves all clouds, since a sort for each would cost more than the rest of the view.
    order = torch.rand(is_gone.shape[1], device=is_gone.device).argsort()
    stays = ~is_gone[:, order]
    stays |= ~stays.any(1, keepdim=True)
    places = stays.cumsum(1)
    # The points that stay move to the places from 1 on, and all others to place 0.
    packed = F.pad(places, (0, 1)).scatter_(1, places * stays, order.expand_as(places))
    return packed.gather(1, 1 + torch.arange(count, device=order.device) % places[:, -1:])


def _draw(points: Tensor, *shape: int) -> Tensor:
    return points.new_empty(len(points), *shape)
