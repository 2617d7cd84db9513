"""What the methods that make views of a cloud agree have in common."""

from abc import abstractmethod
from typing import NamedTuple

from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from ssl3d.data import Batch
from ssl3d.encoders import Encoder, EncoderSettings
from ssl3d.layers import Linear, LinearNormAct
from ssl3d.pretexts.base import Illustration, Pretext, PretextSettings, scalars_of, spread
from ssl3d.pretexts.objective import Scalars
from ssl3d.pretexts.regions import RegionAgreement, Regions
from ssl3d.pretexts.views import View, ViewSettings


class SiameseSettings(PretextSettings, ViewSettings):
    region_weight: NonNegativeFloat = 0.0
    """The weight of the term that makes each cell of a cloud agree across the views."""
    regions: PositiveInt = 16
    """The number of cells in the term that `region_weight` weighs."""

    def check(self, encoder: EncoderSettings, points: int) -> None:
        super().check(encoder, points)
        if self.mask == "token":
            self.check_patches(encoder, round(self.crop * points), self.mask_ratio)


class Views(NamedTuple):
    views: list[View]
    regions: list[Regions]
    """The cells of the first two views. It is empty unless the region term is on."""


class Siamese(Pretext):
    """A subclass has a `projector`, and says in `loss` how it compares the projections."""

    settings: SiameseSettings
    projector: nn.Module

    def __init__(self, settings: SiameseSettings, encoder: Encoder, points: int) -> None:
        super().__init__(settings, encoder, points)
        self.region_agreement = RegionAgreement(encoder, settings.regions) if settings.region_weight else None

    def make_views(self, points: Tensor) -> list[View]:
        return [self.settings.view(points, self.encoder, self.points) for _ in range(2)]

    @abstractmethod
    def loss(self, projections: list[Tensor], views: list[View]) -> Tensor:
        """Return the loss for one projection (B, D) of each view."""

    def prepare(self, batch: Batch) -> Views:
        points = self.clouds(batch, spare=self.settings.draws_points)
        views = self.make_views(points)
        return Views(views, self.region_agreement.locate(points, views[:2]) if self.region_agreement else [])

    def forward(self, prepared: Views) -> Scalars:
        # A pass for each view, so that BatchNorm sees one view at a time.
        encodings = [view.encode(self.encoder) for view in prepared.views]
        projections = [self.projector(encoding.pooled) for encoding in encodings]
        loss = self.loss(projections, prepared.views)
        more = {"projection_spread": spread(projections[0])}
        if self.region_agreement:
            more["region_loss"] = self.region_agreement(encodings[:2], prepared.regions)
            loss = loss + self.settings.region_weight * more["region_loss"]
        penalty = sum(encoding.penalty for encoding in encodings) / len(encodings)
        return scalars_of(loss, encodings[0]._replace(penalty=penalty), **more)

    def illustrate(self, batch: Batch) -> Illustration:
        views = enumerate(self.prepare(batch).views, 1)
        return super().illustrate(batch) | {f"view {number}": (view.points(),) for number, view in views}


def head(in_width: int, hidden_width: int, out_width: int) -> nn.Module:
    """Return the two-layer projector or predictor: linear, BN, ReLU, linear."""
    return nn.Sequential(LinearNormAct(in_width, hidden_width), Linear(hidden_width, out_width))
