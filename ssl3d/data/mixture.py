"""Several datasets in one stream. A member's weight is its share of the clouds, whatever its size."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

import torch

from ssl3d.core.fields import PER_POINT
from ssl3d.core.settings import derive_seed, digest
from ssl3d.data.info import Batch, DatasetInfo
from ssl3d.data.stream import Pace, RankSlice, Source, Stream


def describe_mixture(name: str, members: Sequence[DatasetInfo], weights: Sequence[float]) -> DatasetInfo:
    """Describe a mixture. It has the points and fields that all members have, but no classes or parts."""
    for member in members:
        if member.splits:
            member.require(split="train")
    finite = all(member.splits for member in members)
    ups = {member.up for member in members if "up" in member.origin}
    origin: dict[str, Any] = {
        "mixture": {member.name: weight for member, weight in zip(members, weights, strict=True)}
    }
    return DatasetInfo(
        name=name,
        fingerprint=digest([member.fingerprint for member in members], list(map(str, _shares(weights)))),
        points=min(member.points for member in members),
        fields=frozenset.intersection(*(member.fields for member in members)) - {"label", "parts"},
        splits={"train": sum(member.splits["train"] for member in members)} if finite else {},
        classes=[],
        class_parts=[],
        stored=all(member.stored for member in members),
        size=sum(member.size for member in members),
        origin=origin | ({"up": ups.pop()} if len(ups) == 1 else {}),
        datasets=[dataset for member in members for dataset in member.datasets],
    )


def _shares(weights: Sequence[float]) -> list[Fraction]:
    """Return each member's share of what the members before it leave."""
    exact = [Fraction(str(weight)) for weight in weights]
    return [weight / sum(exact[member:]) for member, weight in enumerate(exact)]


class Mixture(Source):
    """Several datasets in fixed proportions in every micro-batch. Each has epochs of its own."""

    def __init__(self, info: DatasetInfo, members: Sequence[Source], weights: Sequence[float]) -> None:
        self.info = info
        self._members, self._shares = members, _shares(weights)

    @property
    def size(self) -> int | None:
        return self.info.splits.get("train")

    def paced(
        self, rank_slice: RankSlice, pace: Pace, fields: Collection[str], device: torch.device
    ) -> Stream:
        self.info.require(fields)
        with ExitStack() as stack:
            streams = []
            for number, member in enumerate(self._members):
                own = replace(rank_slice, seed=derive_seed(rank_slice.seed, "member", number))
                stream = member.paced(own, partial(self._taken, number, pace), fields, device)
                streams.append(stack.enter_context(closing(stream)))
            for step in zip(*streams, strict=True):
                yield [self._join(substream, fields) for substream in zip(*step, strict=True)]

    def _taken(self, member: int, pace: Pace, step: int) -> int:
        """Return a member's pace. Rounding the running total carries fractions over to later steps."""
        left = pace(step)
        for share in self._shares[:member]:
            left -= int(left * share)
        return int(left * self._shares[member])

    def _join(self, batches: Sequence[Batch], fields: Collection[str]) -> Batch:
        def cut(field: str, rows: torch.Tensor) -> torch.Tensor:
            return rows[:, : self.info.points] if field in PER_POINT else rows

        return {
            field: torch.cat([cut(field, batch[field]) for batch in batches if batch]) for field in fields
        }
