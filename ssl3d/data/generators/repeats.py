"""Parts of composite shapes that are repeated: in a row across the body, or in a ring about the up axis."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ssl3d.data.generators.base import RandomTensors


@dataclass(frozen=True)
class Repeats:
    count: Tensor
    """(B, P): how often each part appears."""
    step: Tensor
    """(B, P, 3): the shift from one copy to the next."""
    turn: Tensor
    """(B, P): the angle about the up axis from one copy to the next."""
    axes: Tensor
    """(B, P, 3): the axes along which the copies lie, so that the part needs no mirror image there."""

    @classmethod
    def draw(cls, centre: Tensor, extent: Tensor, rng: RandomTensors) -> Self:
        """Repeat some parts, given their `centre` and half of their bounding box (B, P, 3)."""
        is_repeated, count = rng.chance(0.3), rng.integer(3, 6)
        is_repeated[:, 0].fill_(False)
        is_ring = is_repeated & rng.chance(0.3) & (centre[..., ::2] != 0).any(-1)
        # A row runs along the axis on which the body has most room for it, to the body's farther end.
        along = one_hot((extent[:, :1] / extent).argmax(-1), 3).bool() & (is_repeated & ~is_ring)[..., None]
        end = torch.where(centre > 0, -1, 1) * (extent[:, :1] - extent).abs()
        in_plane = is_ring[..., None] & (torch.arange(3, device=rng.device) != 1)
        return cls(
            torch.where(is_repeated, count, 1),
            along * (end - centre) / (count - 1)[..., None],
            is_ring * 2 * math.pi / count,
            along | in_plane,
        )

    def spread(
        self, points: Tensor, normals: Callable[[], Tensor], part: Tensor, rng: RandomTensors
    ) -> tuple[Tensor, Callable[[], Tensor]]:
        """Move each of the `points` (B, 3, N), with its normal, to a random copy of its `part` (B, N)."""
        copy = (rng.uniform(0, 1, part.shape[1]) * self.count.gather(1, part)).floor()
        angle = copy * self.turn.gather(1, part)
        cos, sin = angle.cos(), angle.sin()

        def turned(vectors: Tensor) -> Tensor:
            x, y, z = vectors.unbind(1)
            return torch.stack([x * cos + z * sin, y, z * cos - x * sin], 1)

        steps = self.step.mT.gather(2, part[:, None].expand(-1, 3, -1))
        return turned(points) + copy[:, None] * steps, lambda: turned(normals())
