"""SimpleShape (Oyarzun's thesis, section 4.2.1): a plane curve, extruded to a cylinder or a cone."""

from typing import ClassVar

import torch
from torch import Tensor

from ssl3d.data.generators.base import Drawn, RandomTensors, ShapeGenerator, rotation, unit_normals
from ssl3d.data.generators.curves import FAMILIES, Curves

_STEP = 1e-3
"""Half the stretch of a curve, of 2 in all, over which its tangent is taken."""


class SimpleShape(ShapeGenerator):
    """Points are uniform in the curve's parameter and the height, not by area, as in the thesis.

    Its translation and undersampling are left out: normalising undoes the one, and the other changes
    nothing in independent draws. The share of cones and the amounts of noise are our own choice.
    """

    rotation: bool = True
    """Turn four in five shapes by whole degrees about each axis."""
    noise: bool = True
    """Add noise to 30-80% of the points of two in three shapes.

    For half of those it is uniform (±1/n, n 15-20), and else Gaussian (deviation 1/n, n 20-30).
    """

    redrawn: ClassVar = frozenset({"normals"})

    @property
    def classes(self) -> list[str]:
        return [f"{family}-{extrusion}" for family in FAMILIES for extrusion in ("cylinder", "cone")]

    def draw(self, rng: RandomTensors) -> Drawn:
        curves, cone = Curves.draw(rng), rng.chance(0.5)
        place = rng.uniform(-1, 1, self.points)
        section = curves.at(place)
        section = section / section.amax((1, 2), keepdim=True)
        height, rise = rng.uniform(0.5, 4, 1, 1), rng.uniform(0, 1, 1, self.points)
        width = torch.where(cone[:, None, None], rise, 1)
        points = torch.cat([section * width, height * (rise - 0.5)], 1)
        turn = _turn(rng) if self.rotation else None
        if turn is not None:
            points = turn @ points
        if self.noise:
            points = points + _noise(rng, self.points)

        def normals() -> Tensor:
            """Return those of the surface before the noise. They keep to one side of the curve."""
            along = curves.at((place + _STEP).clamp(max=1)) - curves.at((place - _STEP).clamp(min=-1))
            upwards = torch.cat([section * cone[:, None, None], height.expand_as(rise)], 1)
            upright = unit_normals(torch.cat([along, torch.zeros_like(rise)], 1), upwards)
            return (upright if turn is None else turn @ upright).mT

        return {"points": points.mT, "normals": normals, "label": 2 * curves.family[:, 0] + cone}


def _turn(rng: RandomTensors) -> Tensor:
    """Return matrices (B, 3, 3) that turn four in five clouds by whole degrees about each axis."""
    x, y, z = (rng.integer(-180, 179, 3) * rng.chance(0.8, 1)).float().deg2rad().unbind(1)
    return rotation(0, x) @ rotation(1, y) @ rotation(2, z)


def _noise(rng: RandomTensors, points: int) -> Tensor:
    """Offsets (B, 3, N) for some points of a shape: none, uniform or Gaussian, in a third of shapes each."""
    kind = rng.integer(0, 2, 1, 1)
    touched = (kind > 0) & (rng.uniform(0, 1, 1, points) < rng.uniform(0.3, 0.8, 1, 1))
    uniform = rng.uniform(-1, 1, 3, points) / rng.integer(15, 20, 1, 1)
    gaussian = rng.normal(3, points) / rng.integer(20, 30, 1, 1)
    return touched * torch.where(kind == 1, uniform, gaussian)
