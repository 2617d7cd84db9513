"""Damage to clouds (B, N, C) in the unit sphere, at strengths from 1 to 5.

The kinds and amounts are ModelNet-C's (Ren et al., 2022), with its counts of points as shares of 1,024.
`one_side` is our own.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl3d.core.settings import derive_seed
from ssl3d.data.generators.base import RandomTensors, rotation
from ssl3d.encoders import Channels
from ssl3d.geometry import depth_behind_front, normalise, take, xyz

STRENGTHS = (1, 2, 3, 4, 5)
_CLOUDS_AT_ONCE = 256
_MOST_CLUSTERS = 7


class Corrupted(NamedTuple):
    clouds: Tensor
    """The damaged clouds (B, M, C)."""
    origins: Tensor
    """Each point's index (B, M) in the original cloud, or -1 if it was added."""

    @classmethod
    def whole(cls, clouds: Tensor) -> "Corrupted":
        return cls(clouds, torch.arange(clouds.shape[1]).expand(len(clouds), -1))


def corrupt(clouds: Tensor, channels: Channels, kind: str, strength: int) -> Corrupted:
    """Damage clouds of any size and place. The same clouds always get the same damage."""
    random = torch.Generator().manual_seed(derive_seed("corruption", kind, strength))

    def in_unit_sphere(block: Tensor) -> Corrupted:
        points, centre, scale = normalise(xyz(block))
        block = channels.changed(block, position=lambda _: points)
        block, origins = CORRUPTIONS[kind](block, channels, strength, RandomTensors(random, (len(block),)))
        return Corrupted(
            channels.changed(block, position=lambda x: x * scale[:, None, None] + centre[:, None]), origins
        )

    blocks = [in_unit_sphere(block.float()) for block in clouds.split(_CLOUDS_AT_ONCE)]
    return Corrupted(*map(torch.cat, zip(*blocks, strict=True)))


def _noise(clouds: Tensor, channels: Channels, strength: int, rng: RandomTensors) -> Corrupted:
    offsets = 0.01 * strength * rng.normal(clouds.shape[1], 3)
    return Corrupted.whole(channels.changed(clouds, position=lambda x: x + offsets))


def _scale(clouds: Tensor, channels: Channels, strength: int, rng: RandomTensors) -> Corrupted:
    most = 1.5 + 0.1 * strength
    factors = rng.uniform(1 / most, most, 1, 3)
    stretched = channels.changed(
        clouds,
        position=lambda x: normalise(x * factors)[0],
        direction=lambda x: F.normalize(x / factors, dim=-1),
    )
    return Corrupted.whole(stretched)


def _rotation(clouds: Tensor, channels: Channels, strength: int, rng: RandomTensors) -> Corrupted:
    x, y, z = (strength * rng.uniform(-6, 6, 3)).deg2rad().unbind(1)
    turn = rotation(2, z) @ rotation(1, y) @ rotation(0, x)
    return Corrupted.whole(
        channels.changed(clouds, position=lambda x: x @ turn, direction=lambda x: x @ turn)
    )


def _dropped_points(clouds: Tensor, channels: Channels, strength: int, rng: RandomTensors) -> Corrupted:
    count = clouds.shape[1]
    return _without_highest(clouds, rng.uniform(0, 1, count), int(count * (strength + 1) / 8))


def _dropped_regions(clouds: Tensor, channels: Channels, strength: int, rng: RandomTensors) -> Corrupted:
    points, count = xyz(clouds), _share(clouds, 100 * strength)
    clusters, is_gone = _clusters(count, rng), torch.zeros(clouds.shape[:2], dtype=torch.bool)
    for cluster in range(_MOST_CLUSTERS):
        middle = take(points, (rng.uniform(0, 1, clouds.shape[1]) - is_gone.float()).argmax(1, keepdim=True))
        nearest = (points - middle).norm(dim=-1).masked_fill(is_gone, math.inf).topk(count, largest=False)
        is_hit = torch.arange(count) < (clusters == cluster).sum(1, keepdim=True)
        is_gone |= torch.zeros_like(is_gone).scatter(1, nearest.indices, is_hit)
    return _without_highest(clouds, is_gone.float(), count)


def _one_side(clouds: Tensor, channels: Channels, strength: int, rng: RandomTensors) -> Corrupted:
    """Drop the points that lie deepest behind what a far viewer sees in their place."""
    seen = xyz(clouds) @ torch.linalg.qr(rng.normal(3, 3)).Q
    seen[..., 2] *= rng.sign(1)
    return _without_highest(clouds, depth_behind_front(seen), int(clouds.shape[1] * (strength + 1) / 10))


def _added_points(clouds: Tensor, channels: Channels, strength: int, rng: RandomTensors) -> Corrupted:
    count = _share(clouds, 10 * strength)
    points = F.normalize(rng.normal(count, 3), dim=-1) * rng.uniform(0, 1, count, 1) ** (1 / 3)
    return _with_added(clouds, channels, rng.integer(0, clouds.shape[1] - 1, count), points, rng)


def _added_clusters(clouds: Tensor, channels: Channels, strength: int, rng: RandomTensors) -> Corrupted:
    count = _share(clouds, 100 * strength)
    clusters = _clusters(count, rng)
    middles = take(rng.integer(0, clouds.shape[1] - 1, _MOST_CLUSTERS), clusters)
    spreads = take(rng.uniform(0.075, 0.125, _MOST_CLUSTERS, 1), clusters)
    points = take(xyz(clouds), middles) + spreads * rng.normal(count, 3)
    return _with_added(clouds, channels, middles, points / points.square().sum(-1, True).clamp(min=1), rng)


def _share(clouds: Tensor, of_1024: int) -> int:
    return max(1, round(clouds.shape[1] * of_1024 / 1024))


def _clusters(count: int, rng: RandomTensors) -> Tensor:
    """Return a cluster (B, count) for each of that many points. A cloud has one to seven clusters."""
    return (rng.uniform(0, 1, count) * rng.integer(1, _MOST_CLUSTERS, 1)).long()


def _without_highest(clouds: Tensor, ranks: Tensor, count: int) -> Corrupted:
    kept = ranks.argsort(stable=True)[:, : clouds.shape[1] - count].sort().values
    return Corrupted(take(clouds, kept), kept)


def _with_added(
    clouds: Tensor, channels: Channels, like: Tensor, points: Tensor, rng: RandomTensors
) -> Corrupted:
    """Add `points`, coloured `like` the cloud's. They lie on no surface, so their normals are random."""
    directions = F.normalize(rng.normal(like.shape[1], 3), dim=-1)
    added = channels.changed(take(clouds, like), position=lambda _: points, direction=lambda _: directions)
    origins = F.pad(Corrupted.whole(clouds).origins, (0, like.shape[1]), value=-1)
    return Corrupted(torch.cat([clouds, added], 1), origins)


CORRUPTIONS: dict[str, Callable[[Tensor, Channels, int, RandomTensors], Corrupted]] = {
    "noise": _noise,
    "dropped_points": _dropped_points,
    "dropped_regions": _dropped_regions,
    "added_points": _added_points,
    "added_clusters": _added_clusters,
    "scale": _scale,
    "rotation": _rotation,
    "one_side": _one_side,
}
