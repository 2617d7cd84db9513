"""Point-MLP (Ma et al., 2022): residual MLPs on normalised neighbourhoods, in four stages."""

from typing import Annotated, ClassVar, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from ssl3d.encoders.base import SMALL_PATCHES, TINY_PATCHES, Encoder, EncoderSettings, Encoding, Level
from ssl3d.geometry import farthest_points, nearest_neighbours, take, xyz
from ssl3d.layers import (
    EdgeLinearNormAct,
    LinearNormAct,
    edge_moments,
    in_chunks,
    linear,
    max_over,
    most_clouds,
    recomputed,
    widened,
)

# Each stage's width as a multiple of the embedding's, and its residual blocks on each side of the pooling.
_STAGES = ((2, 2), (4, 2), (8, 2), (16, 2))
_ELITE_STAGES = ((2, 1), (4, 1), (8, 2), (8, 1))

# All stages hold equally many activations, and the first two cost least to recompute. Each of those is
# recomputed once its residual blocks hold this many values (43 clouds at full size), which halves the memory.
_RECOMPUTED_FROM = 2**28


class PointMlpSettings(EncoderSettings):
    width: Annotated[int, Field(ge=2)] = 64
    """The width of the embedding. Each stage doubles it."""
    anchors: Annotated[int, Field(ge=8)] = 512
    """The number of anchors in the first stage. Each further one halves them."""
    neighbours: PositiveInt = 24
    """The number of points in each anchor's group."""
    elite: bool = False
    """Use fewer blocks, bottlenecks a quarter as wide, and a last stage that does not widen."""

    takes_channels: ClassVar = True
    presets: ClassVar = {
        "tiny": {**TINY_PATCHES, "width": 4, "anchors": 32, "neighbours": 4},
        "small": {**SMALL_PATCHES, "width": 16, "anchors": 64, "neighbours": 12},
    }

    @model_validator(mode="after")
    def _last_stage_has_neighbours(self) -> Self:
        if self.anchors < 4 * self.neighbours:
            raise ValueError(
                f"encoder.anchors={self.anchors} must be at least 4 × encoder.neighbours={self.neighbours}"
            )
        return self

    @property
    def fewest_points(self) -> int:
        return self.neighbours

    def build(self) -> "PointMlp":
        return PointMlp(self)


class Residual(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.first = LinearNormAct(width, hidden, bias=False)
        self.second = LinearNormAct(hidden, width, bias=False, slope=1)

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x)) + x).relu_()


class Stage(nn.Module):
    def __init__(self, in_width: int, width: int, hidden: int, blocks: int) -> None:
        super().__init__()
        self.values_per_edge = blocks * (hidden + width)
        # Shaped as published, which also puts them under weight decay.
        self.scale = nn.Parameter(torch.ones(1, 1, 1, in_width))
        self.shift = nn.Parameter(torch.zeros(1, 1, 1, in_width))
        self.transfer = EdgeLinearNormAct(2 * in_width, width, bias=False)
        self.before = nn.Sequential(*(Residual(width, hidden) for _ in range(blocks)))
        self.after = nn.Sequential(*(Residual(width, hidden) for _ in range(blocks)))

    def forward(self, features: Tensor, anchors: Tensor, index: Tensor) -> Tensor:
        """Pool `features` (B, N, C) to (B, S, width), over `index` (B, S, k) around `anchors` (B, S)."""
        if self.training:
            return self.after(self._pool(features, anchors, index))
        values_each = index[0].numel() * self.transfer.norm.num_features
        return self.after(in_chunks(self._pool, features, anchors, index, values_each=values_each))

    def _pool(self, features: Tensor, anchors: Tensor, index: Tensor) -> Tensor:
        # `transfer` maps (scale·(f_j − f_i)/spread + shift) ‖ f_i, so it can run before the gathering.
        of_difference, of_anchor = self.transfer.linear.weight.chunk(2, 1)
        relative = widened(features) - features[:, :1].detach()
        values = linear(relative / _spread(relative, anchors, index), of_difference * self.scale.flatten())
        offsets = linear(take(features, anchors), of_anchor, linear(self.shift.flatten(), of_difference))
        edges = self.transfer.edges(values, widened(offsets) - take(values, anchors), index)
        return max_over(self.before(edges))


def _spread(features: Tensor, anchors: Tensor, index: Tensor) -> Tensor:
    """Return each cloud's deviation (B, 1, 1) over all differences of neighbour and anchor, plus 1e-5."""
    _, variance, samples = edge_moments(features, -take(features, anchors), index).pooled(1)
    # The floor keeps the gradient finite for a cloud whose points all coincide.
    return (variance * (samples / (samples - 1))).clamp_min(1e-20).sqrt().view(-1, 1, 1) + 1e-5


class PointMlp(Encoder):
    """A Point-MLP, whose levels are the embedding and the four stages.

    A stage never has more anchors than there are points.
    """

    settings: PointMlpSettings

    def __init__(self, settings: PointMlpSettings) -> None:
        stages = _ELITE_STAGES if settings.elite else _STAGES
        widths = (settings.width, *(factor * settings.width for factor, _ in stages))
        super().__init__(settings, widths[-1], widths)
        self.embedding = LinearNormAct(self.channels.width, settings.width, bias=False)
        self.stages = nn.ModuleList(
            Stage(in_width, width, width // 4 if settings.elite else width, blocks)
            for in_width, width, (_, blocks) in zip(widths, widths[1:], stages, strict=False)
        )

    def forward(self, clouds: Tensor) -> Encoding:
        self.check(clouds)
        settings, points = self.settings, xyz(clouds)
        levels = [Level(points, self.embedding(clouds))]
        anchors = farthest_points(points, min(settings.anchors, points.shape[1]))
        for depth, stage in enumerate(self.stages):
            assert isinstance(stage, Stage)
            points, features = levels[-1]
            centres = take(points, anchors)
            index = nearest_neighbours(centres, points, settings.neighbours)
            edges = most_clouds(len(index)) * index[0].numel() if torch.is_grad_enabled() else 0
            lean = settings.checkpointing or (depth < 2 and edges * stage.values_per_edge >= _RECOMPUTED_FROM)
            levels.append(Level(centres, recomputed(stage, features, anchors, index, enabled=lean)))
            # The centres are in FPS order, so their first ones are the next FPS sample.
            count = min(settings.anchors // 2 ** (depth + 1), centres.shape[1])
            anchors = torch.arange(count, device=points.device).expand(points.shape[0], -1)
        return Encoding(max_over(levels[-1].features), tuple(levels))
