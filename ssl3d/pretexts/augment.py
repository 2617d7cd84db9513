"""Random changes to batches of clouds (B, N, 3), drawn anew for each cloud."""

import math

import torch
from torch import Tensor

from ssl3d.core.fields import PER_POINT
from ssl3d.data import Batch
from ssl3d.geometry import random_indices, take


def sample(batch: Batch, count: int) -> Batch:
    """Return a raw batch with `count` of each cloud's points, in random order and in fp32."""
    index = random_indices(batch["points"], count)
    sampled = {name: take(values, index) if name in PER_POINT else values for name, values in batch.items()}
    return sampled | {"points": sampled["points"].float()}


def _uniform(points: Tensor, low: float, high: float, axes: int) -> Tensor:
    return points.new_empty(len(points), 1, axes).uniform_(low, high)


def scale(points: Tensor, low: float = 2 / 3, high: float = 3 / 2, *, isotropic: bool = False) -> Tensor:
    return points * _uniform(points, low, high, 1 if isotropic else 3)


def shift(points: Tensor, reach: float = 0.2) -> Tensor:
    return points + _uniform(points, -reach, reach, 3)


def rotate(points: Tensor) -> Tensor:
    """Turn each cloud by a random angle about the up axis, Y."""
    angle = _uniform(points, 0, 2 * math.pi, 1)
    cos, sin = angle.cos(), angle.sin()
    x, y, z = points.split(1, -1)
    return torch.cat([x * cos + z * sin, y, z * cos - x * sin], -1)


def jitter(points: Tensor, sigma: float = 0.01, limit: float = 0.05) -> Tensor:
    return points + (sigma * torch.randn_like(points)).clamp(-limit, limit)
