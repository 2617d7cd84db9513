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
from ssl3d.geometry import Patches, make_patches
from ssl3d.layers import full_precision
from ssl3d.layers.memory import eager_on_cpu

SURFEL_WIDTH = 3 + 9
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
    """Surfels pooled against fixed anchors. Its one level is the surfels themselves."""

    settings: SurfelSettings
    anchors: Tensor

    def __init__(self, settings: SurfelSettings) -> None:
        others = settings.channels.width - 3
        super().__init__(settings, 2 * settings.anchors, (SURFEL_WIDTH + others,))
        self.register_buffer("anchors", draw_anchors(settings.anchors, others))

    def forward(self, points: Tensor) -> Encoding:
        self.check(points)
        count = points.shape[1]
        patches = make_patches(
            points, min(self.settings.centres, count), min(self.settings.neighbours, count)
        )
        surfels = surfels_of(patches)
        return Encoding(anchor_features(surfels, self.anchors), (Level(patches.centres, surfels),))


def surfels_of(patches: Patches) -> Tensor:
    """Return each patch's surfel (B, G, 12 + E): its place, its spread, and its means of E other inputs."""
    with full_precision(patches.points):
        # With the channels first, every operation runs over long rows, and not over three values.
        points = patches.points.permute(3, 2, 0, 1).contiguous()
        middles = points.mean(1)
        offsets = points[:3] - middles[:3].unsqueeze(1)
        covariances = torch.stack([(offsets * axis).sum(1) for axis in offsets]).permute(2, 3, 0, 1)
        middles = middles.permute(1, 2, 0)
        return _describe(patches.centres + middles[..., :3], covariances, middles[..., 3:])


def anchor_features(surfels: Tensor, anchors: Tensor) -> Tensor:
    """Pool `surfels` (B, G, C) against `anchors` (A, C), which gives features (B, 2A).

    Each anchor gives its distance to the nearest surfel, and a soft count of them.
    """

    def pooled(rows: Tensor) -> Tensor:
        spans = rows @ right.T
        nearest = (spans.amin(1) - 1).clamp_min(0).sqrt()
        return torch.cat([nearest, spans.reciprocal_().square_().square_().mean(1).sqrt()], -1)

    with full_precision(surfels):
        # With two more columns on each side, one product gives 1 + the squared distances (B, G, A).
        surfels = surfels.detach()
        own, theirs = (x.square().sum(-1, keepdim=True) for x in (surfels, anchors))
        left = torch.cat([surfels, own + 1, torch.ones_like(own)], -1)
        right = torch.cat([-2 * anchors, torch.ones_like(theirs), theirs], -1)
        # One cloud's distances fit a CPU's cache, which makes the passes over them several times as fast.
        return torch.cat([pooled(rows) for rows in (left.split(1) if eager_on_cpu(left) else [left])])


def _describe(places: Tensor, covariances: Tensor, others: Tensor) -> Tensor:
    """Join places (..., 3), covariances (..., 3, 3) at a trace of 2, and `others` (..., E)."""
    trace = covariances.diagonal(dim1=-2, dim2=-1).sum(-1, keepdim=True)
    spread = 2 * covariances.flatten(-2) / (trace + 1e-9)
    return torch.cat([_POSITION_WEIGHT * places, _SPREAD_WEIGHT * spread, _CHANNEL_WEIGHT * others], -1)


def draw_anchors(count: int, others: int) -> Tensor:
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
