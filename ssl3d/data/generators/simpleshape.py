"""SimpleShape (Oyarzun's thesis, section 4.2.1): a plane curve, extruded to a cylinder or a cone."""

import torch
from torch import Tensor

from ssl3d.data.generators.base import Dice, ShapeGenerator, rotation
from ssl3d.data.generators.curves import FAMILIES, Curves
from ssl3d.data.info import Batch


class SimpleShape(ShapeGenerator):
    """Points are uniform in the curve's parameter and the height, not by area, as in the thesis.

    Its translation and undersampling are left out: normalising undoes the one, and the other changes
    nothing in independent draws. The share of cones and the amounts of noise are our own choice.
    """

    rotation: bool = True
    noise: bool = True

    @property
    def classes(self) -> list[str]:
        return [f"{family}-{extrusion}" for family in FAMILIES for extrusion in ("cylinder", "cone")]

    def draw(self, dice: Dice) -> Batch:
        curves, cone = Curves.draw(dice), dice.chance(0.5)
        section = curves.at(dice.uniform(-1, 1, self.points))
        section = section / section.amax((1, 2), keepdim=True)
        height, rise = dice.uniform(0.5, 4, 1, 1), dice.uniform(0, 1, 1, self.points)
        width = torch.where(cone[:, None, None], rise, 1)
        points = torch.cat([section * width, height * (rise - 0.5)], 1)
        if self.rotation:
            points = _rotate(points, dice)
        if self.noise:
            points = points + _noise(dice, self.points)
        return {"points": points.mT, "label": 2 * curves.family[:, 0] + cone}


def _rotate(points: Tensor, dice: Dice) -> Tensor:
    """Turn four in five clouds (B, 3, N) by whole degrees about each axis."""
    x, y, z = (dice.integer(-180, 179, 3) * dice.chance(0.8, 1)).float().deg2rad().unbind(1)
    return rotation(0, x) @ rotation(1, y) @ rotation(2, z) @ points


def _noise(dice: Dice, points: int) -> Tensor:
    """Offsets (B, 3, N) for some points of a shape: none, uniform or Gaussian, in a third of shapes each."""
    kind = dice.integer(0, 2, 1, 1)
    touched = (kind > 0) & (dice.uniform(0, 1, 1, points) < dice.uniform(0.3, 0.8, 1, 1))
    uniform = dice.uniform(-1, 1, 3, points) / dice.integer(15, 20, 1, 1)
    gaussian = dice.normal(3, points) / dice.integer(20, 30, 1, 1)
    return touched * torch.where(kind == 1, uniform, gaussian)
