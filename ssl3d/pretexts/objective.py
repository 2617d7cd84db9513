"""What the training loop trains. An objective knows no device, rank or path."""

from abc import abstractmethod
from typing import Any, NamedTuple

from torch import Tensor, nn

from ssl3d.data import Batch

Scalars = dict[str, Tensor]
"""A step's `loss`, and whatever else is worth a curve, as tensors without axes."""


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
    def forward(self, views: Any) -> Scalars:
        """Return the loss and the other scalars for what `prepare` made."""

    def groups(self) -> list[Group]:
        """Return the parts that stand apart from the main parameter group."""
        return []

    def lr_scales(self) -> dict[nn.Parameter, float]:
        """Return factors on the rates of single parameters. They are still clipped with their group."""
        return {}

    def after_step(self, progress: float) -> None:
        """Follow an optimiser step, after which the fraction `progress` of the training is done.

        Under the schedule `hold` only the decay counts, so it stays 0 until that begins.
        It runs outside the graph. A schedule writes its value into a buffer here, in place, and `forward`
        reads that buffer.
        """
