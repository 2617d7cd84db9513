"""What the training loop trains. An objective knows no device, rank or path."""

import copy
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ssl3d.data import Batch

Scalars = dict[str, Tensor]
"""`loss`, and whatever else is worth a curve."""


class Group(NamedTuple):
    """A part that learns at its own rate and is clipped on its own, such as a discriminator."""

    name: str
    module: nn.Module
    lr_scale: float = 1.0


class Objective(nn.Module):
    """A step is `forward(prepare(batch))`, and replays as one CUDA graph.

    So both keep their shapes fixed, never read a value back to the host, and draw only from torch's
    global generator. `forward` is also compiled, and runs under autocast.
    """

    fields: frozenset[str] = frozenset({"points"})
    """What a batch must hold."""
    whole_batch = False
    """Whether the loss compares all clouds of a step, which rules out gradient accumulation."""

    @abstractmethod
    def prepare(self, batch: Batch) -> Any:
        """Sample, augment and group a raw batch, in fp32 and without gradients."""

    @abstractmethod
    def forward(self, views: Any) -> Scalars: ...

    def groups(self) -> list[Group]:
        """The parts that stand apart from the main parameter group."""
        return []


class Teacher(nn.Module):
    """A frozen copy of `student`, which the loop moves towards it after each optimiser step.

    `momentum` maps the fraction of training done to the share of itself that the copy keeps.
    Only parameters are averaged: the copy has its own BatchNorm statistics.
    """

    def __init__(self, student: nn.Module, momentum: Callable[[float], float]) -> None:
        super().__init__()
        self.network: Any = copy.deepcopy(student).requires_grad_(False)
        self.copy_of = dict(zip(student.parameters(), self.network.parameters(), strict=True))
        self.momentum = momentum
