"""An objective's tensors as views of a few flat ones.

DeepSpeed does host work for each parameter, which would cost more than the step itself. So it is
shown one vector. That also makes clipping, the moving average and undoing a step a few operations each.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ssl3d.pretexts import Objective, Teacher

# Tensor cores and compiled kernels want aligned addresses.
ALIGNMENT = 16


def concatenate(tensors: Sequence[Tensor], tail: int = 0) -> Tensor:
    """Return one vector of `tensors`, each padded to the alignment, and then `tail` zeros."""
    zeros = tensors[0].new_zeros(ALIGNMENT + tail)
    pieces = [piece for tensor in tensors for piece in (tensor.reshape(-1), zeros[: _padding(tensor)])]
    return torch.cat([piece for piece in [*pieces, zeros[:tail]] if len(piece)])


def split(vector: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Undo `concatenate`: return views of `vector` that are shaped `like` the given tensors."""
    views, start = [], 0
    for tensor in like:
        views.append(vector[start : start + tensor.numel()].view(tensor.shape))
        start += tensor.numel() + _padding(tensor)
    return views


def _padding(tensor: Tensor) -> int:
    return -tensor.numel() % ALIGNMENT


def _share(vector: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    """Make `tensors` views of `vector`."""
    for tensor, view in zip(tensors, split(vector, tensors), strict=True):
        tensor.data = view
    return vector


class Segment(NamedTuple):
    """A stretch of the weights that is treated alike."""

    start: int
    stop: int
    group: int
    lr_scale: float
    decays: bool


class Average(NamedTuple):
    """A teacher's copy of a segment."""

    teacher: Teacher
    segment: Segment
    weights: Tensor


class FlatModel(nn.Module):
    """What Accelerate and DeepSpeed train: all of an objective's learning parameters as one."""

    def __init__(self, objective: Objective, ranks: int) -> None:
        super().__init__()
        apart = objective.groups()
        group_of = {p: index for index, group in enumerate(apart, 1) for p in group.module.parameters()}
        lr_scales = [1.0, *(group.lr_scale for group in apart)]
        teachers = [module for module in objective.modules() if isinstance(module, Teacher)]

        alike: dict[tuple[int, bool, tuple[Teacher, ...]], dict[str, nn.Parameter]] = defaultdict(dict)
        for name, parameter in objective.named_parameters():
            if parameter.requires_grad:
                decays = parameter.dim() > 1 and "token" not in name.rpartition(".")[2]
                followers = tuple(teacher for teacher in teachers if parameter in teacher.copy_of)
                alike[group_of.get(parameter, 0), decays, followers][name] = parameter

        self.group_names = ["", *(group.name for group in apart)]
        self.members: dict[str, Tensor] = {}
        self.segments: list[Segment] = []
        self.averages: list[Average] = []
        length = 0
        for (group, decays, followers), members in alike.items():
            size = sum(member.numel() + _padding(member) for member in members.values())
            self.segments.append(Segment(length, length + size, group, lr_scales[group], decays))
            self.members |= members
            length += size
            for teacher in followers:
                copies = [teacher.copy_of[member] for member in members.values()]
                self.averages.append(Average(teacher, self.segments[-1], _share(concatenate(copies), copies)))

        self._tail = -length % (ALIGNMENT * ranks)  # This makes ZeRO's shards equal and aligned.
        self.weights = nn.Parameter(self.concatenate(list(self.members.values())).detach())
        by_type: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        for buffer in objective.buffers():
            by_type[buffer.dtype].append(buffer)
        self.statistics = [_share(concatenate(buffers), buffers) for buffers in by_type.values()]

    def concatenate(self, tensors: Sequence[Tensor]) -> Tensor:
        """Join one tensor for each member into a vector that is laid out like the weights."""
        return concatenate(tensors, self._tail)

    def split(self, vector: Tensor) -> dict[str, Tensor]:
        """Return views of a vector that is laid out like the weights, by the members' names."""
        return dict(zip(self.members, split(vector, list(self.members.values())), strict=True))

    def share_weights(self) -> None:
        """Make the members views of the weights. Call it after DeepSpeed has moved those."""
        _share(self.weights.data, list(self.members.values()))

    def forward(self, gradient: Tensor) -> Tensor:
        """Return a loss whose gradient is `gradient`, which is how the engine is handed a finished one."""
        return self.weights.dot(gradient)
