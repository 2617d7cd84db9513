"""From stored or loaded clouds to what a network sees."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ssl3d.core.fields import GEOMETRY
from ssl3d.data import Batch
from ssl3d.encoders import Channels
from ssl3d.geometry import farthest_points, take
from ssl3d.models import ModelCard


@dataclass(frozen=True)
class Preprocessing:
    """It takes the first `points` of a normalised cloud, unless a protocol of fine-tuning says otherwise."""

    points: int
    farthest_of: int | None = None
    """Take the farthest points among this many."""
    normalised: bool = True
    inputs: str = "xyz"
    withheld: tuple[str, ...] = ()
    """Fields that the network must predict. It gets zeros for them, so a cloud need not have them."""

    @classmethod
    def of(cls, card: ModelCard) -> "Preprocessing":
        head = card.head
        return cls(card.points, head.get("farthest_of"), head.get("normalised", True), card.encoder.inputs)

    def within(self, stored: int) -> "Preprocessing":
        """Return the same view for clouds that have only `stored` points."""
        among = self.farthest_of and min(self.farthest_of, stored)
        return replace(self, points=min(self.points, stored), farthest_of=among)

    @property
    def needs(self) -> int:
        """Points in each cloud that `apply` is given."""
        return self.farthest_of or self.points

    @property
    def channels(self) -> Channels:
        return Channels.of(self.inputs)

    @property
    def fields(self) -> frozenset[str]:
        """The fields of each cloud that `apply` is given."""
        return (
            frozenset(self.channels.fields)
            .difference(self.withheld)
            .union(() if self.normalised else GEOMETRY)
        )

    def apply(self, batch: Batch, device: torch.device) -> Tensor:
        """Return the batch's clouds (B, points, C) as the network sees them, on the CPU."""
        clouds = self.channels.join(batch, self.withheld)
        if self.farthest_of:
            clouds = take(clouds, farthest_points(batch["points"].to(device).float(), self.points).cpu())
        if self.normalised:
            return clouds
        return self.channels.changed(clouds, position=lambda points: denormalised(points, batch).float())


def denormalised(points: Tensor, batch: Batch) -> Tensor:
    """Return the batch's `points` (B, N, 3) at their original size and place, in float64."""
    return points * batch["scale"][:, None, None] + batch["centre"][:, None]
