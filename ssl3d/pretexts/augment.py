"""Random changes to batches of clouds (B, N, C), drawn anew for each cloud. `channels` says what C holds.

None of them changes a cloud's size: a stretched M6 bolt must not pass for an M8.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ssl3d.core.fields import PER_POINT
from ssl3d.data import Batch
from ssl3d.encoders import XYZ, Channels
from ssl3d.geometry import ANGLES, Rotation, random_indices, take, turned

_SHARE_BLANKED = 0.2


def sample(batch: Batch, count: int) -> Batch:
    """Return a raw batch with `count` of each cloud's points, in random order and in fp32."""
    index = random_indices(batch["points"], count)
    sampled = {name: take(values, index) if name in PER_POINT else values for name, values in batch.items()}
    return sampled | {"points": sampled["points"].float()}


def _uniform(clouds: Tensor, low: float, high: float, axes: int) -> Tensor:
    return clouds.new_empty(len(clouds), 1, axes).uniform_(low, high)


def scale(
    clouds: Tensor,
    low: float = 2 / 3,
    high: float = 3 / 2,
    *,
    isotropic: bool = False,
    channels: Channels = XYZ,
) -> Tensor:
    """Stretch each cloud. Its normals stay at right angles to the stretched surface."""
    factors = _uniform(clouds, low, high, 1 if isotropic else 3)
    return channels.changed(
        clouds, position=lambda x: x * factors, direction=lambda x: F.normalize(x / factors, dim=-1)
    )


def shift(clouds: Tensor, reach: float = 0.2, *, channels: Channels = XYZ) -> Tensor:
    return channels.changed(clouds, position=lambda x: x + _uniform(x, -reach, reach, 3))


def rotate(clouds: Tensor, rotation: Rotation = "up", *, channels: Channels = XYZ) -> Tensor:
    """Turn each cloud with its normals: about the up axis, Y, or to any orientation."""
    if rotation == "none":
        return clouds
    angles = _uniform(clouds, 0, 2 * math.pi, ANGLES[rotation])
    return channels.changed(
        clouds, position=lambda x: turned(x, angles), direction=lambda x: turned(x, angles)
    )


def jitter(clouds: Tensor, sigma: float = 0.01, limit: float = 0.05, *, channels: Channels = XYZ) -> Tensor:
    def noisy(points: Tensor) -> Tensor:
        return points + (sigma * torch.randn_like(points)).clamp(-limit, limit)

    return channels.changed(clouds, position=noisy)


def relight(clouds: Tensor, channels: Channels) -> Tensor:
    """Change the contrast, brightness and tint of colours and intensities, and blank them in some clouds.

    Otherwise two views of a cloud could be matched by their colours alone, as Chen et al. (2020) found.
    """

    def relit(values: Tensor) -> Tensor:
        offset = _uniform(values, -0.3, 0.3, 1) + _uniform(values, -0.1, 0.1, values.shape[-1])
        return (values * _uniform(values, 0.6, 1.4, 1) + offset) * (
            _uniform(values, 0, 1, 1) > _SHARE_BLANKED
        )

    return channels.changed(clouds, appearance=relit)
