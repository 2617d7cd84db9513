"""DGCNN (Wang et al., 2019): EdgeConv on the nearest neighbours in each layer's own feature space."""

from itertools import pairwise
from typing import ClassVar

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from ssl3d.encoders.base import SMALL_PATCHES, TINY_PATCHES, Encoder, EncoderSettings, Encoding, Level
from ssl3d.geometry import nearest_neighbours, xyz
from ssl3d.layers import (
    EdgeLinearNormAct,
    LinearNormAct,
    full_precision,
    in_chunks,
    linear,
    max_over,
    recomputed,
    widened,
)

_SLOPE = 0.2


class DgcnnSettings(EncoderSettings):
    width: PositiveInt = 64
    """The width of the first two EdgeConvs. The others are 2 and 4 times as wide, the last layer 16."""
    neighbours: PositiveInt = 20
    """The number of edges of each point. Oyarzun's thesis code uses 40, and the weights fit either."""

    takes_channels: ClassVar = True
    presets: ClassVar = {
        "tiny": {**TINY_PATCHES, "width": 4, "neighbours": 4},
        "small": {**SMALL_PATCHES, "width": 16, "neighbours": 10},
    }

    @property
    def fewest_points(self) -> int:
        return self.neighbours

    def build(self) -> "Dgcnn":
        return Dgcnn(self)


class EdgeConv(nn.Module):
    """The maximum over neighbours j of a layer on (x_j − x_i) ‖ x_i, from two maps per point."""

    def __init__(self, in_width: int, out_width: int) -> None:
        super().__init__()
        self.edge = EdgeLinearNormAct(2 * in_width, out_width, bias=False, slope=_SLOPE)

    def forward(self, x: Tensor, index: Tensor) -> Tensor:
        """Map `x` (B, N, in_width) to (B, N, out_width), over the neighbours `index` (B, N, k)."""
        of_difference, of_centre = self.edge.linear.weight.chunk(2, 1)
        values = linear(x, of_difference)
        return self.edge.best_edges(values, widened(linear(x, of_centre)) - values, index)


class Pooling(nn.Module):
    """One more layer on the EdgeConvs' joined outputs (B, N, C), pooled to max ‖ mean (B, 2·out_width)."""

    def __init__(self, in_width: int, out_width: int) -> None:
        super().__init__()
        self.wide = LinearNormAct(in_width, out_width, bias=False, slope=_SLOPE)

    def forward(self, *outputs: Tensor) -> Tensor:
        if self.training:
            return self._pool(*outputs)
        return in_chunks(self._pool, *outputs, values_each=outputs[0].shape[1] * self.wide.norm.num_features)

    def _pool(self, *outputs: Tensor) -> Tensor:
        wide = self.wide(torch.cat(outputs, -1))
        return torch.cat([max_over(wide), wide.mean(1)], -1)


class Dgcnn(Encoder):
    """A DGCNN, whose levels are the outputs of the four EdgeConvs."""

    settings: DgcnnSettings

    def __init__(self, settings: DgcnnSettings) -> None:
        widths = tuple(factor * settings.width for factor in (1, 1, 2, 4))
        super().__init__(settings, 4 * sum(widths), widths)
        self.convs = nn.ModuleList(EdgeConv(*pair) for pair in pairwise((self.channels.width, *widths)))
        self.pool = Pooling(sum(widths), 2 * sum(widths))

    def forward(self, clouds: Tensor) -> Encoding:
        self.check(clouds)
        points = xyz(clouds)
        # In bf16, the differences between neighbouring coordinates would be coarse.
        with full_precision(points):
            outputs = [self._convolve(self.convs[0], clouds, points)]
        for conv in self.convs[1:]:
            outputs.append(self._convolve(conv, outputs[-1], outputs[-1]))
        pooled = recomputed(self.pool, *outputs, enabled=self.settings.checkpointing)
        return Encoding(pooled, tuple(Level(points, output) for output in outputs))

    def _convolve(self, conv: nn.Module, x: Tensor, space: Tensor) -> Tensor:
        index = nearest_neighbours(space, space, self.settings.neighbours)
        return recomputed(conv, x, index, enabled=self.settings.checkpointing)
