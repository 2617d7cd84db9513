"""Ranks that share a micro-batch. Each computes some of its clouds, and they exchange what spans them all.

Outside `shared`, and for a rank that has its micro-batches to itself, nothing is exchanged.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ssl3d.core.heartbeat import heartbeat
from ssl3d.core.settings import derive_seed


@dataclass(frozen=True)
class BatchDivision:
    """One rank's part of a step. The ranks form equal teams, and each team takes its micro-batches in turn.

    There are as many teams as can be, so ranks share a micro-batch only where they must.
    """

    micro_batch_size: int
    micro_batches: int = 1
    rank: int = 0
    ranks: int = 1

    @property
    def teams(self) -> int:
        return math.gcd(self.micro_batches, self.ranks)

    @property
    def team_size(self) -> int:
        return self.ranks // self.teams

    @property
    def place_in_team(self) -> int:
        return self.rank % self.team_size

    @property
    def own_micro_batches(self) -> range:
        team, each = self.rank // self.team_size, self.micro_batches // self.teams
        return range(team * each, (team + 1) * each)

    @property
    def own_clouds(self) -> range:
        """Its rows in each of those micro-batches. The ranks' numbers differ by at most one."""
        size, place = self.micro_batch_size, self.place_in_team
        return range(place * size // self.team_size, (place + 1) * size // self.team_size)

    @property
    def loss_weight(self) -> float:
        """The factor on its mean loss that makes the plain mean over the ranks the mean over the clouds."""
        return len(self.own_clouds) * self.team_size / self.micro_batch_size

    def seeds(self, seed: int, step: int) -> list[int]:
        """Return a seed for each own micro-batch. Only sharing one makes its draws depend on the ranks."""
        member = [self.place_in_team] if self.place_in_team else []
        return [derive_seed(seed, step, place, *member) for place in self.own_micro_batches]

    def own_part(self, micro_batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        own = self.own_clouds
        return {name: x[own.start : own.stop] if self.team_size > 1 else x for name, x in micro_batch.items()}


class _Present:
    """The division that is in force, as plain numbers, which a compiler takes for constants."""

    def __init__(self, division: BatchDivision) -> None:
        self.ranks, self.team_size = division.ranks, division.team_size
        self.team = _team_of(self.team_size) if self.team_size > 1 else None
        self.clouds = len(division.own_clouds)
        self.most_clouds = -(-division.micro_batch_size // self.team_size)
        self.before = division.rank // self.team_size * division.micro_batch_size + division.own_clouds.start
        self.after = division.teams * division.micro_batch_size - self.before - self.clouds


@cache
def _team_of(size: int) -> Any:
    return dist.new_subgroups(size)[0]


_present = _Present(BatchDivision(1))


@contextmanager
def shared(division: BatchDivision) -> Iterator[None]:
    """Put `division` in force. Every rank enters this together."""
    global _present
    before, _present = _present, _Present(division)
    try:
        yield
    finally:
        _present = before


def has_peers() -> bool:
    return _present.ranks > 1


def is_shared() -> bool:
    return _present.team_size > 1


def most_clouds(own: int) -> int:
    """Return a number of clouds that all ranks of a team agree on, for choices that they must make alike."""
    return _present.most_clouds if is_shared() else own


def micro_batch_sum(values: Tensor) -> Tensor:
    """Return the sum of `values` over the ranks that share this micro-batch. Gradients flow through it.

    A loss that is not a mean over clouds, such as a ratio of two sums, needs it for each sum.
    """
    return _Sum.apply(values, True) if is_shared() else values


def whole_batch(rows: Tensor) -> Tensor:
    """Return the rows (B, D) of all ranks in their order, given this rank's `rows` (b, D)."""
    if _present.ranks == 1:
        return rows
    each = len(rows) // _present.clouds
    before, after = (rows.new_zeros(each * n, *rows.shape[1:]) for n in (_present.before, _present.after))
    return _Sum.apply(torch.cat([before, rows, after]), False)


class _Sum(torch.autograd.Function):
    """Every rank's loss depends on the sum, so its gradient is a sum over the same ranks."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, within_team: bool) -> Tensor:
        ctx.within_team = within_team
        # Compiled by torch 2.11, an output that was changed in place would get no gradient.
        return _all_reduce(values, within_team).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_reduce(gradient, ctx.within_team), None


def _all_reduce(values: Tensor, within_team: bool) -> Tensor:
    total = values.clone(memory_format=torch.contiguous_format)
    with nullcontext() if torch.compiler.is_compiling() else heartbeat.waiting():
        dist.all_reduce(total, group=_present.team if within_team else None)
    return total
