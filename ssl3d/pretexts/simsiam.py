"""PointSIMSIAM (Oyarzun, 2024), after SimSiam (Chen and He, 2021)."""

from typing import ClassVar

from pydantic import PositiveInt
from torch import Tensor, nn

from ssl3d.encoders import Encoder
from ssl3d.layers import LinearNormAct, mlp
from ssl3d.pretexts.losses import crossed_cosine_loss
from ssl3d.pretexts.siamese import Siamese, SiameseSettings, head
from ssl3d.pretexts.views import View


class SimSiamSettings(SiameseSettings):
    width: PositiveInt = 2048
    """The width of the projector's layers."""
    predictor_width: PositiveInt = 512
    """The hidden width of the predictor."""

    presets: ClassVar = {
        "tiny": {"width": 32, "predictor_width": 16},
        "small": {"width": 512, "predictor_width": 128},
    }

    def build(self, encoder: Encoder, points: int) -> "SimSiam":
        return SimSiam(self, encoder, points)


class SimSiam(Siamese):
    """Each view predicts the other's projection, through which no gradient flows."""

    def __init__(self, settings: SimSiamSettings, encoder: Encoder, points: int) -> None:
        super().__init__(settings, encoder, points)
        width = settings.width
        self.projector = nn.Sequential(
            *mlp(encoder.pooled_width, width, width), LinearNormAct(width, width, slope=1)
        )
        self.predictor = head(width, settings.predictor_width, width)

    def loss(self, projections: list[Tensor], views: list[View]) -> Tensor:
        return crossed_cosine_loss([self.predictor(projection) for projection in projections], projections)
