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
from ssl3d.geometry import ANGLES, Rotation, random_indices, take, turned, xyz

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
    return _scaled(clouds, _uniform(clouds, low, high, 1 if isotropic else 3), channels)


def _scaled(clouds: Tensor, factors: Tensor, channels: Channels) -> Tensor:
    return channels.changed(
        clouds, position=lambda x: x * factors, direction=lambda x: F.normalize(x / factors, dim=-1)
    )


def stretch(clouds: Tensor, most: float, *, mirror: bool = False, channels: Channels = XYZ) -> Tensor:
    """Stretch or shrink each axis by up to the factor `most`. With `mirror`, X and Z may also be reversed."""
    factors = _uniform(clouds, -math.log(most), math.log(most), 3).exp()
    if mirror:
        factors[..., ::2] *= 1 - 2 * (_uniform(clouds, 0, 1, 2) < 0.5)
    return _scaled(clouds, factors, channels)


def warp(clouds: Tensor, amount: float, *, channels: Channels = XYZ) -> Tensor:
    """Change the proportions along each axis, by slopes within 1 ± `amount`. Boxes stay boxes."""
    frequency, phase = _uniform(clouds, 2, 6, 3), _uniform(clouds, 0, 2 * math.pi, 3)
    angles = torch.addcmul(phase, xyz(clouds), frequency)
    return channels.changed(
        clouds,
        position=lambda x: torch.addcmul(x, angles.sin(), amount / frequency),
        direction=lambda x: F.normalize(x / (1 + amount * angles.cos()), dim=-1),
    )


def clutter(clouds: Tensor, most: float, *, channels: Channels = XYZ) -> Tensor:
    """Put a shrunken, shifted piece of the next cloud in place of up to the share `most` of the points."""
    count = round(most * clouds.shape[1])
    others = clouds[:, :count].roll(1, 0)
    others = shift(scale(others, 0.1, 0.5, channels=channels), 0.8, channels=channels)
    is_replaced = _uniform(clouds, -count, count, 1) > torch.arange(count, device=clouds.device)[:, None]
    return torch.cat([torch.where(is_replaced, others, clouds[:, :count]), clouds[:, count:]], 1)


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
