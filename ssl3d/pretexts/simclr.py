"""SimCLR (Chen et al., 2020) on Oyarzun's views."""

from typing import ClassVar

import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from ssl3d.encoders import Encoder
from ssl3d.layers import whole_batch
from ssl3d.pretexts.losses import info_nce_loss
from ssl3d.pretexts.siamese import Siamese, SiameseSettings, head
from ssl3d.pretexts.views import View


class SimClrSettings(SiameseSettings):
    hidden_width: PositiveInt = 2048
    """The hidden width of the projector."""
    width: PositiveInt = 128
    """The width of a projection."""
    temperature: PositiveFloat = 0.1
    """The temperature of the InfoNCE loss."""

    presets: ClassVar = {"tiny": {"hidden_width": 32, "width": 16}, "small": {"hidden_width": 512}}

    @property
    def whole_batch(self) -> bool:
        return True

    def build(self, encoder: Encoder, points: int) -> "SimClr":
        return SimClr(self, encoder, points)


class SimClr(Siamese):
    """Each view must pick out the other view of its cloud among all views of the step."""

    settings: SimClrSettings

    def __init__(self, settings: SimClrSettings, encoder: Encoder, points: int) -> None:
        super().__init__(settings, encoder, points)
        self.projector = head(encoder.pooled_width, settings.hidden_width, settings.width)

    def loss(self, projections: list[Tensor], views: list[View]) -> Tensor:
        first, second = (whole_batch(F.normalize(projection.float())) for projection in projections)
        return info_nce_loss(first, second, self.settings.temperature)
