"""PointNet (Qi et al., 2017), in the three-layer form that both theses use."""

from typing import ClassVar

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from ssl3d.encoders.base import SMALL_PATCHES, TINY_PATCHES, Encoder, EncoderSettings, Encoding, Level
from ssl3d.geometry import xyz
from ssl3d.layers import Linear, LinearNormAct, full_precision, mlp, recomputed, widened


class PointNetSettings(EncoderSettings):
    width: PositiveInt = 64
    """The width of the local feature. The next layers are 2 and 16 times as wide."""
    input_transform: bool = True
    """Apply a T-Net to the coordinates."""
    feature_transform: bool = True
    """Apply a T-Net to the local feature."""
    orthogonality: NonNegativeFloat = 0.001
    """The weight of the penalty ‖AAᵀ − I‖ on the feature transform A."""

    takes_channels: ClassVar = True
    presets: ClassVar = {"tiny": {**TINY_PATCHES, "width": 8}, "small": {**SMALL_PATCHES, "width": 32}}

    def build(self) -> "PointNet":
        return PointNet(self)


class GlobalFeature(nn.Module):
    """Two layers and a maximum, from local features (B, N, width) to a global one (B, 16·width)."""

    def __init__(self, width: int, slope: float) -> None:
        super().__init__()
        self.hidden = LinearNormAct(width, 2 * width)
        self.wide = LinearNormAct(2 * width, 16 * width, slope=slope)

    def forward(self, local: Tensor) -> Tensor:
        return self.wide.max(self.hidden(local))


class TNet(nn.Module):
    """A network from features (B, N, in_width) to a matrix (B, size, size) that transforms row vectors."""

    def __init__(self, in_width: int, size: int, width: int) -> None:
        super().__init__()
        self.size = size
        self.local = LinearNormAct(in_width, width)
        self.pool = GlobalFeature(width, slope=0)
        self.head = mlp(16 * width, 8 * width, 4 * width)
        self.out = Linear(4 * width, size * size)

    def forward(self, x: Tensor) -> Tensor:
        size = self.size
        change = self.out(self.head(self.pool(self.local(x))))
        return widened(change).view(-1, size, size) + torch.eye(size, device=x.device)


class PointNet(Encoder):
    """A PointNet, whose one level is the local feature after the feature transform."""

    settings: PointNetSettings

    def __init__(self, settings: PointNetSettings) -> None:
        width = settings.width
        super().__init__(settings, 16 * width, (width,))
        self.input_transform = TNet(self.channels.width, 3, width) if settings.input_transform else None
        self.local = LinearNormAct(self.channels.width, width)
        self.feature_transform = TNet(width, width, width) if settings.feature_transform else None
        self.pool = GlobalFeature(width, slope=1)

    def forward(self, clouds: Tensor) -> Encoding:
        self.check(clouds)
        lean = self.settings.checkpointing
        points, aligned = xyz(clouds), clouds
        if self.input_transform is not None:
            matrix = recomputed(self.input_transform, clouds, enabled=lean)
            with full_precision(points):
                aligned = self.channels.changed(clouds, position=lambda x: x @ matrix)

        local = self.local(aligned)
        penalty: Tensor | float = 0.0
        if self.feature_transform is not None:
            matrix = recomputed(self.feature_transform, local, enabled=lean)
            local = local @ matrix
            penalty = self.settings.orthogonality * _distance_from_orthogonal(matrix)
        return Encoding(recomputed(self.pool, local, enabled=lean), (Level(points, local),), penalty)


def _distance_from_orthogonal(matrices: Tensor) -> Tensor:
    with full_precision(matrices):
        identity = torch.eye(matrices.shape[-1], device=matrices.device)
        return torch.linalg.matrix_norm(matrices @ matrices.mT - identity).mean()
