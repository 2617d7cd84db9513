"""From stored or loaded clouds to what a network sees."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ssl3d.core.fields import GEOMETRY
from ssl3d.data import Batch
from ssl3d.encoders import Channels
from ssl3d.geometry import farthest_points, principal_axes, take
from ssl3d.models import ModelCard

_ALIGNED_BY = 4096


@dataclass(frozen=True)
class Preprocessing:
    """How a stored cloud becomes a network's input: by default its first `points`, normalised."""

    points: int
    farthest_of: int | None = None
    """If set, the `points` are a farthest point sample of this many."""
    normalised: bool = True
    inputs: str = "xyz"
    withheld: tuple[str, ...] = ()
    """Fields that the network must predict. It gets zeros for them, so a cloud need not have them."""
    aligned_by: int | None = None
    """If set, each cloud is turned onto the principal axes of this many of its points."""

    @classmethod
    def of(cls, card: ModelCard) -> "Preprocessing":
        head = card.head
        return cls(card.points, head.get("farthest_of"), head.get("normalised", True), card.encoder.inputs)

    @classmethod
    def for_features(cls, card: ModelCard) -> "Preprocessing":
        """Return the view of `embed` and `search`.

        A network that was trained on any orientation still gives turned copies different features. So its
        clouds are aligned first, which costs it nothing.
        """
        view = cls.of(card)
        return (
            replace(view, aligned_by=max(view.needs, _ALIGNED_BY))
            if card.head.get("rotate") == "any"
            else view
        )

    def within(self, stored: int) -> "Preprocessing":
        """Return the same view for clouds that have only `stored` points."""
        among = self.farthest_of and min(self.farthest_of, stored)
        aligned_by = self.aligned_by and min(self.aligned_by, stored)
        return replace(self, points=min(self.points, stored), farthest_of=among, aligned_by=aligned_by)

    @property
    def needs(self) -> int:
        """The number of points in each cloud that `apply` is given."""
        return self.aligned_by or self.farthest_of or self.points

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
        channels, count = self.channels, self.farthest_of or self.points
        clouds = channels.join(batch, self.withheld)[:, :count]
        if self.farthest_of:
            chosen = farthest_points(batch["points"][:, :count].to(device).float(), self.points)
            clouds = take(clouds, chosen.cpu())
        if not self.normalised:
            clouds = channels.changed(clouds, position=lambda points: denormalised(points, batch).float())
        if self.aligned_by:
            axes = principal_axes(batch["points"])
            clouds = channels.changed(
                clouds.float(), position=lambda x: x @ axes, direction=lambda x: x @ axes
            )
        return clouds


def denormalised(points: Tensor, batch: Batch) -> Tensor:
    """Return the batch's `points` (B, N, 3) at their original size and place, in float64."""
    return points * batch["scale"][:, None, None] + batch["centre"][:, None]
