"""A hierarchical network on surfels, which is cheap enough to pretrain on a CPU.

No weight ever meets a single point: patches become surfels, surfels groups, and groups the cloud.
"""

from typing import ClassVar

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from ssl3d.encoders.base import Encoder, EncoderSettings, Encoding, Level
from ssl3d.encoders.surfels import SURFEL_WIDTH, anchor_features, draw_anchors, surfels_of
from ssl3d.geometry import Patches, farthest_points, make_patches, nearest_neighbours, take
from ssl3d.layers import BatchNorm, Linear, LinearNormAct, Whitening, max_over, mlp, neighbour_max, recomputed

_ADJACENT_GROUPS = 6
_ANCHOR_WEIGHT = 0.3
"""Times the square root of the width, it makes the anchors' features about as varied as the learnt ones."""


class SurfelNetSettings(EncoderSettings):
    patches: PositiveInt = 256
    """The number of surfels. They are also the patches that masked pretexts hide."""
    patch_size: PositiveInt = 16
    """The number of points that give a surfel its position and covariance."""
    width: PositiveInt = 64
    """The width of a surfel's features. A group's are four times as wide, and the last layer eight times."""
    groups: PositiveInt = 32
    """The number of groups of surfels. A masked or small view has fewer, in proportion."""
    group_size: PositiveInt = 16
    """The number of surfels in a group."""
    depth: NonNegativeInt = 0
    """The number of residual blocks in which each group looks at the adjacent ones."""
    anchors: NonNegativeInt = 1024
    """The number of the fixed anchors of `surfels`, whose features are joined to the learnt ones."""
    whitening: NonNegativeInt = 48
    """The number of the features' strongest directions that are evened out once a run has trained."""

    takes_channels: ClassVar = True
    presets: ClassVar = {
        "tiny": {"patches": 16, "patch_size": 8, "width": 8, "groups": 8, "group_size": 4}
        | {"depth": 1, "anchors": 16, "whitening": 4},
        "small": {"patches": 64, "patch_size": 12, "width": 32, "groups": 16, "group_size": 8}
        | {"anchors": 256, "whitening": 32},
    }

    @property
    def is_whitened(self) -> bool:
        return self.whitening > 0

    def build(self) -> "SurfelNet":
        return SurfelNet(self)


class Grouping(nn.Module):
    """An EdgeConv from each centre's neighbours, and a layer on the result. Both also see the places."""

    def __init__(self, in_width: int, hidden_width: int, width: int) -> None:
        super().__init__()
        self.of_neighbour = Linear(in_width + 3, hidden_width, bias=False)
        self.of_centre = Linear(in_width + 3, hidden_width, bias=False)
        self.norm = BatchNorm(hidden_width)
        self.out = LinearNormAct(hidden_width + 3, width, bias=False)

    def forward(self, members: Level, centres: Level, index: Tensor) -> Tensor:
        """Return features (B, S, width) for S `centres`, whose neighbours are `index` (B, S, k)."""
        best = neighbour_max(self.of_neighbour(_placed(members)), index)
        # The maximum comes before BatchNorm, so no pass over the edges is needed for its statistics.
        hidden = self.norm(best + self.of_centre(_placed(centres))).relu()
        return self.out(_placed(Level(centres.points, hidden)))


class Pooling(LinearNormAct):
    def forward(self, x: Tensor) -> Tensor:
        """Return the maximum of this layer over groups (B, S, C), and their own maximum and mean."""
        return torch.cat([self.max(x), max_over(x), x.mean(1)], -1)


def _placed(level: Level) -> Tensor:
    return torch.cat([level.features, level.points.to(level.features.dtype)], -1)


class SurfelNet(Encoder):
    """Its levels are the surfels and the groups.

    Pretraining teaches the network to overlook proportions, and the anchors' features keep them.
    """

    settings: SurfelNetSettings
    anchors: Tensor

    def __init__(self, settings: SurfelNetSettings) -> None:
        width, others = settings.width, settings.channels.width - 3
        super().__init__(settings, 16 * width + 2 * settings.anchors, (width, 4 * width))
        self.lift = mlp(SURFEL_WIDTH + others, width, width, bias=False)
        self.grouping = Grouping(width, 2 * width, 4 * width)
        self.blocks = nn.ModuleList(Grouping(4 * width, 2 * width, 4 * width) for _ in range(settings.depth))
        self.last = Pooling(4 * width, 8 * width, bias=False, slope=1)
        self.register_buffer("anchors", draw_anchors(settings.anchors, others))
        self.whitening = Whitening(self.pooled_width, settings.whitening) if settings.whitening else None
        self.is_learnt_only = False

    def forward(self, clouds: Tensor) -> Encoding:
        self.check(clouds)
        count, settings = clouds.shape[1], self.settings
        return self.encode_patches(
            make_patches(clouds, min(settings.patches, count), min(settings.patch_size, count))
        )

    def encode_patches(self, patches: Patches) -> Encoding:
        surfels = surfels_of(patches)
        fine = Level(patches.centres, self._apply_layer(self.lift, surfels))
        coarse = self._grouped(fine)
        pooled = self._apply_layer(self.last, coarse.features)
        return Encoding(pooled if self.is_learnt_only else self._completed(pooled, surfels), (fine, coarse))

    def keep_to_learnt_features(self) -> None:
        self.is_learnt_only, self.pooled_width = True, 16 * self.settings.width

    def _grouped(self, fine: Level) -> Level:
        settings, count = self.settings, fine.points.shape[1]
        chosen = farthest_points(fine.points, min(count, -(-settings.groups * count // settings.patches)))
        centres = Level(take(fine.points, chosen), take(fine.features, chosen))
        members = nearest_neighbours(centres.points, fine.points, min(settings.group_size, count))
        level = Level(centres.points, self._apply_layer(self.grouping, fine, centres, members))
        if self.blocks:
            adjacent = nearest_neighbours(level.points, level.points, min(_ADJACENT_GROUPS, chosen.shape[1]))
            for block in self.blocks:
                level = Level(level.points, level.features + self._apply_layer(block, level, level, adjacent))
        return level

    def _completed(self, learnt: Tensor, surfels: Tensor) -> Tensor:
        if self.settings.anchors:
            weight = _ANCHOR_WEIGHT * self.settings.width**0.5
            learnt = torch.cat([learnt, weight * anchor_features(surfels, self.anchors)], -1)
        return self.whitening(learnt) if self.whitening else learnt

    def _apply_layer(self, layer: nn.Module, *inputs: Tensor | Level) -> Tensor:
        return recomputed(layer, *inputs, enabled=self.settings.checkpointing)
