"""PointBYOL (Oyarzun, 2024), after BYOL (Grill et al., 2020)."""

from typing import ClassVar

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ssl3d.encoders import Encoder
from ssl3d.pretexts.losses import crossed_cosine_loss
from ssl3d.pretexts.siamese import Siamese, SiameseSettings, head
from ssl3d.pretexts.teacher import Teacher, rising_to_one
from ssl3d.pretexts.views import View


class ByolSettings(SiameseSettings):
    hidden_width: PositiveInt = 4096
    """The hidden width of the projector and of the predictor."""
    width: PositiveInt = 256
    """The width of a projection."""
    momentum: float = Field(0.996, ge=0, le=1)
    """The share of itself that the target keeps in the first step. It rises to 1 along a cosine."""

    presets: ClassVar = {
        "tiny": {"hidden_width": 32, "width": 16},
        "small": {"hidden_width": 512, "width": 128},
    }

    @property
    def has_teacher(self) -> bool:
        return True

    def build(self, encoder: Encoder, points: int) -> "Byol":
        return Byol(self, encoder, points)

    def momentum_at(self, progress: float) -> float:
        return rising_to_one(self.momentum, progress)


class Byol(Siamese):
    """Each view predicts what a moving average of the network makes of the other."""

    def __init__(self, settings: ByolSettings, encoder: Encoder, points: int) -> None:
        super().__init__(settings, encoder, points)
        self.projector = head(encoder.pooled_width, settings.hidden_width, settings.width)
        self.predictor = head(settings.width, settings.hidden_width, settings.width)
        self.target = Teacher(nn.ModuleList([encoder, self.projector]), settings.momentum_at)

    def loss(self, projections: list[Tensor], views: list[View]) -> Tensor:
        encoder, projector = self.target.network
        with torch.no_grad():
            targets = [projector(view.encode(encoder).pooled) for view in views]
        return crossed_cosine_loss([self.predictor(projection) for projection in projections], targets)
