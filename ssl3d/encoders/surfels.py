"""Features that need no training, and so the floor that pretraining has to clear.

A surfel is a small patch of surface: where a neighbourhood of points lies, and how it is spread.
With more inputs than xyz, it also has their means.
"""

from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

from ssl3d.encoders.base import TINY_PATCHES, Encoder, EncoderSettings, Encoding, Level
from ssl3d.geometry import make_patches, xyz
from ssl3d.layers import full_precision

_WIDTH = 3 + 9
_POSITION_WEIGHT, _SPREAD_WEIGHT, _CHANNEL_WEIGHT = 2.0, 0.7, 0.5
_SHARE_OF_LINES = 0.25


class SurfelSettings(EncoderSettings):
    centres: PositiveInt = 256
    """The number of surfels."""
    neighbours: PositiveInt = 16
    """The number of points that give a surfel its position and covariance."""
    anchors: PositiveInt = 1024
    """The number of fixed anchors against which the surfels are pooled."""

    trainable: ClassVar = False
    takes_channels: ClassVar = True
    presets: ClassVar = {"tiny": {**TINY_PATCHES, "centres": 32, "neighbours": 8, "anchors": 32}}

    def build(self) -> "Surfels":
        return Surfels(self)


class Surfels(Encoder):
    """Each fixed anchor gives two features: its distance to the nearest surfel, and a soft count of them.

    Its one level is the surfels themselves.
    """

    settings: SurfelSettings
    anchors: Tensor

    def __init__(self, settings: SurfelSettings) -> None:
        others = settings.channels.width - 3
        super().__init__(settings, 2 * settings.anchors, (_WIDTH + others,))
        self.register_buffer("anchors", _draw_anchors(settings.anchors, others))

    def forward(self, points: Tensor) -> Encoding:
        self.check(points)
        count = points.shape[1]
        with full_precision(points):
            patches = make_patches(
                points, min(self.settings.centres, count), min(self.settings.neighbours, count)
            )
            middles = patches.points.mean(2)
            offsets = xyz(patches.points - middles.unsqueeze(2))
            surfels = _describe(patches.centres + xyz(middles), offsets.mT @ offsets, middles[..., 3:])
            # One cloud's distances fit a CPU's cache, which makes the passes over them several times as fast.
            chunks = [surfels] if surfels.is_cuda or torch.compiler.is_exporting() else surfels.split(1)
            pooled = torch.cat([self._pool(chunk) for chunk in chunks])
        return Encoding(pooled, (Level(patches.centres, surfels),))

    def _pool(self, surfels: Tensor) -> Tensor:
        """Map surfels (B, S, 12 + E) to features (B, 2 × anchors)."""
        # With two more columns on each side, one product gives 1 + the squared distances (B, S, anchors).
        own, theirs = (x.square().sum(-1, keepdim=True) for x in (surfels, self.anchors))
        left = torch.cat([surfels, own + 1, torch.ones_like(own)], -1)
        right = torch.cat([-2 * self.anchors, torch.ones_like(theirs), theirs], -1)
        spans = left @ right.T
        nearest = (spans.amin(1) - 1).clamp_min(0).sqrt()
        return torch.cat([nearest, spans.reciprocal().square().square().mean(1).sqrt()], -1)


def _describe(places: Tensor, covariances: Tensor, others: Tensor) -> Tensor:
    """Join places (..., 3), covariances (..., 3, 3) at a trace of 2, and `others` (..., E)."""
    trace = covariances.diagonal(dim1=-2, dim2=-1).sum(-1, keepdim=True)
    spread = 2 * covariances.flatten(-2) / (trace + 1e-9)
    return torch.cat([_POSITION_WEIGHT * places, _SPREAD_WEIGHT * spread, _CHANNEL_WEIGHT * others], -1)


def _draw_anchors(count: int, others: int) -> Tensor:
    """Return ideal surfels (count, 12 + others): planes and lines, the same for every seed."""
    random = torch.Generator().manual_seed(0)
    radii = 0.9 * torch.rand(count, 1, generator=random) ** 0.6
    places = radii * F.normalize(torch.randn(count, 3, generator=random))
    # Cubing draws the directions towards the coordinate axes, along which made objects are built.
    directions = F.normalize(torch.randn(count, 3, generator=random) ** 3)
    lines = directions.unsqueeze(2) * directions.unsqueeze(1)
    is_line = torch.rand(count, 1, 1, generator=random) < _SHARE_OF_LINES
    channels = 2 * torch.rand(count, others, generator=random) - 1
    return _describe(places, torch.where(is_line, lines, torch.eye(3) - lines), channels)
