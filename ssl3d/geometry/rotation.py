"""Turning clouds: at random, or onto their own principal axes."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

Rotation = Literal["none", "up", "any"]
ANGLES = {"none": 0, "up": 1, "any": 3}
"""How many angles each kind of turn takes."""


def turned(vectors: Tensor, angles: Tensor) -> Tensor:
    """Turn `vectors` (B, N, 3) by `angles` (B, 1, 1) about Y, or by (B, 1, 3) to any orientation.

    Angles that are uniform from 0 to 2π make every orientation equally likely.
    """
    x, y, z = vectors.split(1, -1)
    first, *others = angles.split(1, -1)
    x, z = _in_plane(x, z, first.cos(), first.sin())
    if others:
        # Euler's angles about Y, X and Y. The cosine of the tilt is uniform, not the tilt itself.
        cos = (1 - others[0] / math.pi).clamp(-1, 1)
        y, z = _in_plane(y, z, cos, (1 - cos * cos).sqrt())
        x, z = _in_plane(x, z, others[1].cos(), others[1].sin())
    return torch.cat([x, y, z], -1)


def principal_axes(
    points: Tensor, eigenvectors: Callable[[Tensor], Tensor] = lambda x: torch.linalg.eigh(x).eigenvectors
) -> Tensor:
    """Return rotations (B, 3, 3) such that `points @ rotation` is the same however `points` (B, N, 3) lay.

    The widest spread comes to lie along Z. An axis points to where the cloud is skewed, except the least
    skewed one, which keeps the cloud from being mirrored.

    ONNX has no `eigh`, so the export brings its own `eigenvectors`.
    """
    centred = points.double() - points.double().mean(1, keepdim=True)
    axes = eigenvectors(centred.mT @ centred)
    skew = (centred @ axes).pow(3).sum(1, keepdim=True)
    axes = torch.where(skew < 0, -axes, axes)
    least = torch.arange(3, device=points.device) == skew.abs().argmin(-1, keepdim=True)
    x, y, z = axes.unbind(2)
    determinant = (x * torch.linalg.cross(y, z)).sum(1)
    return torch.where(least & (determinant < 0)[:, None, None], -axes, axes).float()


def _in_plane(a: Tensor, b: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return a * cos + b * sin, b * cos - a * sin
