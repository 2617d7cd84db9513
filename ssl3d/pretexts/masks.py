"""Ways to hide part of each cloud. All hide the same amount of every cloud, so shapes stay fixed."""

import torch
from torch import Tensor

from ssl3d.geometry import Patches, farthest_points, nearest_neighbours, random_indices, take, xyz

REGIONS = 32


def cells(points: Tensor, count: int) -> Tensor:
    """Divide clouds (B, N, C) among `count` farthest points, and return each point's cell (B, N)."""
    points = xyz(points)
    centres = take(points, farthest_points(points, min(count, points.shape[1])))
    return nearest_neighbours(points, centres, 1).squeeze(-1)


def without_regions(points: Tensor, ratio: float) -> Tensor:
    """Apply the mask that Oyarzun describes: random cells go, until `ratio` of the points is gone."""
    count = points.shape[1]
    turn = torch.rand(len(points), REGIONS, device=points.device).gather(1, cells(points, REGIONS))
    return take(points, _lowest(turn, max(1, count - round(ratio * count))))


def with_dropout(points: Tensor, ratio: float) -> Tensor:
    """Apply the mask in Oyarzun's code: copies of the other points replace random ones, in whole 32nds."""
    clouds, count, _ = points.shape
    kept = take(points, random_indices(points, count - int(ratio * REGIONS) * count // REGIONS))
    copies = torch.randint(kept.shape[1], (clouds, count - kept.shape[1]), device=points.device)
    return torch.cat([kept, take(kept, copies)], 1)


def around_a_point(points: Tensor, fraction: float) -> Tensor:
    """Return indices (B, n) of the `fraction` of each cloud that is nearest to one of its points."""
    return _lowest(_distance_from_a_point(xyz(points)), max(1, round(fraction * points.shape[1])))


def split_patches(patches: Patches, ratio: float, *, block: bool = False) -> tuple[Patches, Patches]:
    """Return the visible and the hidden patches. The hidden are random, or a `block` of neighbours."""
    count = patches.centres.shape[1]
    order = (
        _distance_from_a_point(patches.centres).argsort(1)
        if block
        else random_indices(patches.centres, count)
    )
    hidden = int(ratio * count)
    return patches.select(order[:, hidden:]), patches.select(order[:, :hidden])


def blocks_first(centres: Tensor, blocks: int) -> Tensor:
    """Return an order (B, G) of patches whose every start is that many `blocks` of adjacent ones."""
    seeds = take(centres, random_indices(centres, blocks))
    return (centres.unsqueeze(2) - seeds.unsqueeze(1)).square().sum(-1).amin(2).argsort(1)


def _distance_from_a_point(points: Tensor) -> Tensor:
    origin = take(points, torch.randint(points.shape[1], (len(points), 1), device=points.device))
    return (points - origin).square().sum(-1)


def _lowest(keys: Tensor, count: int) -> Tensor:
    """Return indices of the `count` lowest keys. They ascend, so the points keep their random order."""
    return keys.argsort(dim=1, stable=True)[:, :count].sort(1).values
