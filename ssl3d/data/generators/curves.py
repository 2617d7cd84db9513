"""The seven families of plane curves in SimpleShape (Oyarzun's thesis, section 4.2.1).

Where the thesis and the generator of its successor, Symmetria, differ, this follows the generator: the
citrus is multiplied by b, the petal has cos 2mt, and the egg is shifted by a half.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ssl3d.data.generators.base import RandomTensors, choose

FAMILIES = ("citrus", "m-convexities", "petal", "lemniscate", "egg", "mouth", "astroid")


class Curves(NamedTuple):
    """Curves by their family and parameters, each (..., 1). The last four families have no parameters."""

    family: Tensor
    a: Tensor
    b: Tensor
    m: Tensor

    @classmethod
    def draw(cls, rng: RandomTensors) -> "Curves":
        rng = rng.each(1)
        family = rng.integer(0, len(FAMILIES) - 1)
        petal = family == FAMILIES.index("petal")
        return cls(
            family,
            a=torch.where(petal, rng.uniform(1, 2), rng.uniform(0.5, 1.1)),
            b=choose(family, rng.integer(1, 13), rng.uniform(0.2, 0.9), rng.integer(1, 6)),
            m=torch.where(petal, rng.integer(1, 6), rng.integer(3, 9)),
        )

    def at(self, turn: Tensor) -> Tensor:
        """Points (..., 2, N), for `turn` (..., N) that goes once around each curve from -1 to 1."""
        family, a, b, m = self
        t = math.pi * turn
        cos, sin = t.cos(), t.sin()
        along = turn.abs()
        bulge = along * (1 - along)
        convexities = a / (1 + b * (m * t).cos())
        petal = a + b * (2 * m * t).cos()
        lemniscate = sin / (1 + cos**2)
        egg = 1 / (1 + (4 * turn) ** 2) ** 2
        xs, ys = zip(
            (along - 0.5, turn.sign() * b * bulge * bulge.sqrt()),
            (convexities * cos, convexities * sin),
            (petal * cos, petal * sin),
            (lemniscate, lemniscate * cos),
            (egg - 0.5, 4 * turn * egg),
            (cos, sin**3),
            (cos**3, sin**3),
            strict=True,
        )
        return torch.stack([choose(family, *xs), choose(family, *ys)], -2)
