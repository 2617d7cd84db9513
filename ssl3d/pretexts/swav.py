"""SwAV (Caron et al., 2020) on Oyarzun's views. It has no queue, and never freezes the prototypes."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from ssl3d.encoders import Encoder
from ssl3d.layers import full_precision, whole_batch
from ssl3d.pretexts.losses import swapped_assignment_loss
from ssl3d.pretexts.siamese import Siamese, SiameseSettings, head
from ssl3d.pretexts.views import View


class SwavSettings(SiameseSettings):
    hidden_width: PositiveInt = 2048
    """The hidden width of the projector."""
    width: PositiveInt = 128
    """The width of a projection."""
    prototypes: PositiveInt = 256
    """The number of prototypes."""
    temperature: PositiveFloat = 0.1
    """The temperature of the predicted assignment."""
    epsilon: PositiveFloat = 0.05
    """The softness of Sinkhorn's assignment."""
    small_views: NonNegativeInt = 2
    """The number of small views beside the two large ones."""
    small_crop: float = Field(0.25, gt=0, le=1)
    """The share of the cloud that a small view is cut from."""

    presets: ClassVar = {
        "tiny": {"hidden_width": 32, "width": 16, "prototypes": 8},
        "small": {"hidden_width": 512, "prototypes": 64},
    }

    @property
    def whole_batch(self) -> bool:
        return True

    def build(self, encoder: Encoder, points: int) -> "Swav":
        return Swav(self, encoder, points)


class Swav(Siamese):
    """Every view predicts which prototypes the other large views are assigned to."""

    settings: SwavSettings

    def __init__(self, settings: SwavSettings, encoder: Encoder, points: int) -> None:
        super().__init__(settings, encoder, points)
        self.projector = head(encoder.pooled_width, settings.hidden_width, settings.width)
        self.prototypes = nn.Parameter(F.normalize(torch.randn(settings.prototypes, settings.width)))

    def make_views(self, points: Tensor) -> list[View]:
        small = self.settings.replace(crop=self.settings.small_crop, mask="off")
        return super().make_views(points) + [
            small.view(points, self.encoder, self.points) for _ in range(small.small_views)
        ]

    def loss(self, projections: list[Tensor], views: list[View]) -> Tensor:
        with full_precision(self.prototypes):
            prototypes = F.normalize(self.prototypes)
            scores = [
                whole_batch(F.normalize(projection.float()) @ prototypes.T) for projection in projections
            ]
        return swapped_assignment_loss(scores, self.settings.temperature, self.settings.epsilon)
