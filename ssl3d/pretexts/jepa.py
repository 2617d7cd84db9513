"""Latent prediction, after point2vec (Abou Zeid et al., 2023) and Point-JEPA (Saito et al., 2024)."""

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor

from ssl3d.encoders import Encoder
from ssl3d.geometry import Patches
from ssl3d.pretexts.base import scalars_of, spread
from ssl3d.pretexts.masked import Masked, MaskedPatches, MaskedSettings
from ssl3d.pretexts.objective import Scalars
from ssl3d.pretexts.teacher import Teacher


class JepaSettings(MaskedSettings):
    target_layers: PositiveInt = 6
    """The number of the teacher's last layers whose mean is the target."""
    momentum: float = Field(0.9945, ge=0, le=1)
    """The share of itself that the teacher keeps in the first step. It rises linearly to `final_momentum`."""
    final_momentum: float = Field(0.9995, ge=0, le=1)
    """The share of itself that the teacher keeps in the last step."""

    @property
    def has_teacher(self) -> bool:
        return True

    def build(self, encoder: Encoder, points: int) -> "Jepa":
        return Jepa(self, encoder, points)

    def momentum_at(self, progress: float) -> float:
        return self.momentum + (self.final_momentum - self.momentum) * progress


class Jepa(Masked):
    """It predicts the hidden patches' tokens, as a moving average of the encoder that sees all gives them."""

    settings: JepaSettings

    def __init__(self, settings: JepaSettings, encoder: Encoder, points: int) -> None:
        super().__init__(settings, encoder, points, out_width=encoder.token_width)
        self.teacher = Teacher(encoder, settings.momentum_at)

    def forward(self, split: MaskedPatches) -> Scalars:
        guess, encoding = self.predict(split.visible, split.hidden.centres)
        target = self.target(split)
        loss = F.smooth_l1_loss(guess, target, beta=2)
        return scalars_of(loss, encoding, target_spread=spread(target.flatten(0, 1)))

    @torch.no_grad()
    def target(self, split: MaskedPatches) -> Tensor:
        """Return the hidden patches' targets (B, hidden, C): the normalised mean of the last layers."""
        visible, hidden = split
        whole = Patches(
            torch.cat([hidden.centres, visible.centres], 1), torch.cat([hidden.points, visible.points], 1)
        )
        layers = self.teacher.network.token_layers(whole)[-self.settings.target_layers :]
        tokens = torch.stack(layers)[:, :, : hidden.centres.shape[1]].float()
        return F.layer_norm(F.layer_norm(tokens, tokens.shape[-1:]).mean(0), tokens.shape[-1:])
