"""PointNet++ (Qi et al., 2017), with the widths of yanx27's part segmentation networks."""

from typing import Annotated, ClassVar, NamedTuple

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from ssl3d.encoders.base import SMALL_PATCHES, TINY_PATCHES, Encoder, EncoderSettings, Encoding, Level
from ssl3d.geometry import ball_neighbours, farthest_points, take, xyz
from ssl3d.layers import EdgeLinearNormAct, LinearNormAct, full_precision, in_chunks, linear, recomputed


class Scale(NamedTuple):
    """One ball of a level: multiples of the settings' radius and neighbours, and its widths at width 64."""

    radius: float
    neighbours: int
    widths: tuple[int, int, int]


_SINGLE_SCALE = ([Scale(1, 1, (64, 64, 128))], [Scale(2, 2, (128, 128, 256))])
_MULTI_SCALE = (
    [Scale(0.5, 1, (32, 32, 64)), Scale(1, 2, (64, 64, 128)), Scale(2, 4, (64, 96, 128))],
    [Scale(2, 2, (128, 128, 256)), Scale(4, 4, (128, 196, 256))],
)


class PointNet2Settings(EncoderSettings):
    width: Annotated[int, Field(ge=2)] = 64
    """The width of the first layer. All others keep their ratio to it."""
    centres: Annotated[int, Field(ge=4)] = 512
    """The number of centres in the first level. The second has a quarter of them."""
    radius: PositiveFloat = 0.2
    """The radius of the first level's balls. The second doubles it."""
    neighbours: PositiveInt = 32
    """The number of points in each of the first level's balls. The second doubles it."""
    multi_scale: bool = False
    """Take three balls about each centre of the first level, and two in the second."""

    takes_channels: ClassVar = True
    presets: ClassVar = {
        "tiny": {**TINY_PATCHES, "width": 4, "centres": 32, "radius": 0.5, "neighbours": 4},
        "small": {**SMALL_PATCHES, "width": 24, "centres": 128, "radius": 0.25, "neighbours": 12},
    }

    @property
    def fewest_points(self) -> int:
        return self.neighbours

    def build(self) -> "PointNet2":
        return PointNet2(self)


class Ball(nn.Module):
    """A PointNet on (x_j − centre) ‖ f_j for the points j in a ball about each centre."""

    def __init__(self, in_width: int, scale: Scale, settings: PointNet2Settings) -> None:
        super().__init__()
        self.radius = scale.radius * settings.radius
        self.neighbours = scale.neighbours * settings.neighbours
        first, hidden, self.width = (width * settings.width // 64 for width in scale.widths)
        self.first = EdgeLinearNormAct(3 + in_width, first)
        self.hidden = LinearNormAct(first, hidden)
        self.last = LinearNormAct(hidden, self.width)

    def forward(self, points: Tensor, features: Tensor, centres: Tensor, index: Tensor) -> Tensor:
        if self.training:
            return self._pool(points, features, centres, index)
        values_each = index[0].numel() * self.width
        return in_chunks(self._pool, points, features, centres, index, values_each=values_each)

    def _pool(self, points: Tensor, features: Tensor, centres: Tensor, index: Tensor) -> Tensor:
        first = self.first.linear
        of_position, of_features = first.weight[:, :3], first.weight[:, 3:]
        values = linear(features, of_features)
        with full_precision(points):
            values = values + linear(points, of_position)
            offsets = first.bias - linear(centres, of_position)
        return self.last.max(self.hidden(self.first.edges(values, offsets, index)))


class GlobalBall(nn.Module):
    """A PointNet on x ‖ f for all points."""

    def __init__(self, in_width: int, width: int) -> None:
        super().__init__()
        self.first = LinearNormAct(3 + in_width, 4 * width)
        self.hidden = LinearNormAct(4 * width, 8 * width)
        self.last = LinearNormAct(8 * width, 16 * width)

    def forward(self, points: Tensor, features: Tensor) -> Tensor:
        return self.last.max(self.hidden(self.first(torch.cat([points, features], -1))))


class PointNet2(Encoder):
    """A PointNet++, whose levels are the two set abstractions.

    A level never has more centres or neighbours than there are points.
    """

    settings: PointNet2Settings

    def __init__(self, settings: PointNet2Settings) -> None:
        widths, levels = [settings.channels.width], []
        for scales in _MULTI_SCALE if settings.multi_scale else _SINGLE_SCALE:
            levels.append([Ball(widths[-1], scale, settings) for scale in scales])
            widths.append(sum(ball.width for ball in levels[-1]))
        super().__init__(settings, 16 * settings.width, tuple(widths[1:]))
        self.fine, self.coarse = (nn.ModuleList(balls) for balls in levels)
        self.pool = GlobalBall(widths[-1], settings.width)

    def forward(self, clouds: Tensor) -> Encoding:
        self.check(clouds)
        points = xyz(clouds)
        centres = take(points, farthest_points(points, min(self.settings.centres, points.shape[1])))
        fine = self._abstract(self.fine, Level(points, clouds), centres)
        # The centres are in FPS order, so their first ones are the next FPS sample.
        coarse = self._abstract(self.coarse, fine, centres[:, : self.settings.centres // 4])
        return Encoding(recomputed(self.pool, *coarse, enabled=self.settings.checkpointing), (fine, coarse))

    def parameters_by_depth(self) -> list[list[nn.Parameter]]:
        """The balls of one level stand side by side, so they are one layer."""
        return [list(level.parameters()) for level in self.children()]

    def _abstract(self, balls: nn.ModuleList, level: Level, centres: Tensor) -> Level:
        pooled = []
        for ball in balls:
            assert isinstance(ball, Ball)
            size = min(ball.neighbours, level.points.shape[1])
            index = ball_neighbours(centres, level.points, ball.radius, size)
            pooled.append(recomputed(ball, *level, centres, index, enabled=self.settings.checkpointing))
        return Level(centres, torch.cat(pooled, -1))
