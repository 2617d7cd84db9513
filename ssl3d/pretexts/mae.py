"""Point-MAE (Pang et al., 2022). Unlike the official code, it does not embed the hidden patches."""

import torch

from ssl3d.encoders import Encoder
from ssl3d.geometry import chamfer, xyz
from ssl3d.pretexts.base import Illustration, scalars_of
from ssl3d.pretexts.masked import Masked, MaskedPatches, MaskedSettings
from ssl3d.pretexts.objective import Scalars


class MaeSettings(MaskedSettings):
    def build(self, encoder: Encoder, points: int) -> "Mae":
        return Mae(self, encoder, points, out_width=3 * encoder.settings.patch_size)


class Mae(Masked):
    """It reconstructs the coordinates of each hidden patch."""

    def forward(self, split: MaskedPatches) -> Scalars:
        guess, encoding = self.predict(split.visible, split.hidden.centres)
        target = xyz(split.hidden.points)
        return scalars_of(chamfer(guess.view_as(target), target).mean(), encoding)

    def illustrate_hidden(self, split: MaskedPatches) -> Illustration:
        guess, _ = self.predict(split.visible, split.hidden.centres)
        rebuilt = split.hidden._replace(points=guess.view_as(xyz(split.hidden.points)))
        return {"reconstruction": (torch.cat([xyz(split.visible.cloud()), rebuilt.cloud()], 1),)}
