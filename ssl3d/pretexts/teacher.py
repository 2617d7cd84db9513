"""The moving average of a network, which gives BYOL, JEPA and AsymDSD their targets."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ssl3d.layers.norm import batch_norms


def rising_to_one(momentum: float, progress: float) -> float:
    """Return BYOL's and DINO's momentum, which starts at `momentum` and follows a cosine."""
    return 1 - (1 - momentum) * (1 + math.cos(math.pi * progress)) / 2


class Teacher(nn.Module):
    """A frozen copy of `student` that follows it. The loop calls `update` after each optimiser step.

    `momentum` maps the fraction of training done to the share of itself that the copy keeps.
    Only parameters are averaged: the copy has its own BatchNorm statistics.
    """

    def __init__(self, student: nn.Module, momentum: Callable[[float], float]) -> None:
        super().__init__()
        self.network: Any = copy.deepcopy(student).requires_grad_(False)
        self.copy_of = dict(zip(student.parameters(), self.network.parameters(), strict=True))
        self.momentum = momentum
        self.train()

    def train(self, mode: bool = True) -> Self:
        """Use batch statistics in training, but never dropout or stochastic depth: a target is no draw."""
        self.training = mode
        # A module that holds BatchNorm stays in training mode, or it might cut the batch into chunks.
        for module in self.network.modules():
            module.training = mode and bool(batch_norms(module))
        return self

    @torch.no_grad()
    def update(
        self,
        progress: float,
        applied: Tensor | bool = True,
        pairs: Iterable[tuple[Tensor, Tensor]] | None = None,
    ) -> None:
        """Move towards the student, unless the optimiser's step was not `applied`.

        Where many parameters are views of one vector, `pairs` of the student's and the copy's vectors do
        the same in fewer operations.
        """
        share = applied * (1 - self.momentum(progress))
        for student, own in self.copy_of.items() if pairs is None else pairs:
            own.lerp_(student, share)
