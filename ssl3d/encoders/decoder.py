"""One decoder from any encoder's levels to a feature for each point, for colorization and segmentation."""

from torch import Tensor, nn

from ssl3d.encoders.base import Encoder, Encoding, Level
from ssl3d.geometry import interpolate, xyz
from ssl3d.layers import BatchNorm, Linear, LinearNormAct, recomputed

_DROPOUT = 0.5


class Propagation(nn.Module):
    """Feature propagation (Qi et al., 2017): a layer on a level's features ‖ the interpolated coarser ones.

    Interpolation is linear, so the coarser features are mapped first, while there are few of them.
    """

    def __init__(self, own_width: int, coarser_width: int, width: int) -> None:
        super().__init__()
        self.own = Linear(own_width, width, bias=False)
        self.coarser = Linear(coarser_width, width, bias=False)
        self.norm = BatchNorm(width)

    def forward(self, level: Level, coarser: Tensor, coarser_points: Tensor | None) -> Tensor:
        """Return the level's new features. Without `coarser_points`, the `coarser` ones lie at its points."""
        spread = self.coarser(coarser)
        if coarser_points is not None:
            spread = interpolate(level.points, coarser_points, spread)
        return self.norm(self.own(level.features) + spread).relu()


class PointDecoder(nn.Module):
    """Carries the pooled features down through every level, from coarse to fine, and on to the points."""

    def __init__(self, encoder: Encoder, width: int = 128) -> None:
        super().__init__()
        self.width, self.checkpointing = width, encoder.settings.checkpointing
        self.point_width = encoder.channels.per_point.width
        own_widths = (*reversed(encoder.level_widths), self.point_width)
        self.steps = nn.ModuleList(
            Propagation(own_width, 2 * width if step else encoder.pooled_width, 2 * width)
            for step, own_width in enumerate(own_widths)
        )
        self.dropout = nn.Dropout(_DROPOUT)
        self.out = LinearNormAct(2 * width, width, bias=False)

    def forward(self, clouds: Tensor, encoding: Encoding) -> Tensor:
        """Return a feature (B, N, width) for each point of `clouds` (B, N, C), given their encoding."""
        levels = (*reversed(encoding.levels), Level(xyz(clouds), clouds[..., : self.point_width]))
        # One row of pooled features broadcasts over the coarsest level's points.
        decoded, place = encoding.pooled.unsqueeze(1), levels[0].points
        for step, level in zip(self.steps, levels, strict=True):
            elsewhere = None if place is level.points else place
            decoded, place = (
                recomputed(step, level, decoded, elsewhere, enabled=self.checkpointing),
                level.points,
            )
        return recomputed(self.out, self.dropout(decoded), enabled=self.checkpointing)
