"""An objective's tensors, sorted by how a step treats them."""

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


def make_views(vector: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    """Make `tensors` views of `vector`, and return that."""
    for tensor, view in zip(tensors, split(vector, tensors), strict=True):
        tensor.data = view
    return vector


class Treatment(NamedTuple):
    """What a step does with a parameter."""

    group: int
    """Each group is clipped on its own."""
    lr_scale: float
    decays: bool
    teachers: tuple[Teacher, ...]


class Learners:
    """The parameters that learn, by name, in an order in which those that are treated alike are adjacent."""

    def __init__(self, objective: Objective, ranks: int) -> None:
        apart = objective.groups()
        group_of = {p: index for index, group in enumerate(apart, 1) for p in group.module.parameters()}
        group_scales, own_scales = [1.0, *(group.lr_scale for group in apart)], objective.lr_scales()
        self.group_names = ["", *(group.name for group in apart)]
        self.teachers = [module for module in objective.modules() if isinstance(module, Teacher)]

        self.alike: dict[Treatment, dict[str, nn.Parameter]] = defaultdict(dict)
        for name, parameter in objective.named_parameters():
            if parameter.requires_grad:
                group = group_of.get(parameter, 0)
                decays = parameter.dim() > 1 and "token" not in name.rpartition(".")[2]
                teachers = tuple(teacher for teacher in self.teachers if parameter in teacher.copy_of)
                lr_scale = group_scales[group] * own_scales.get(parameter, 1.0)
                self.alike[Treatment(group, lr_scale, decays, teachers)][name] = parameter
        self.named = {name: x for members in self.alike.values() for name, x in members.items()}
        self.treatments = {name: treatment for treatment, members in self.alike.items() for name in members}
        length = sum(x.numel() + _padding(x) for x in self.named.values())
        self._tail = -length % (ALIGNMENT * ranks)  # This makes ZeRO's shards equal and aligned.

    def concatenate(self, tensors: Sequence[Tensor]) -> Tensor:
        """Join one tensor for each parameter into a flat vector."""
        return concatenate(tensors, self._tail)

    def split(self, vector: Tensor) -> dict[str, Tensor]:
        """Return views of such a vector, by the parameters' names."""
        return dict(zip(self.named, split(vector, list(self.named.values())), strict=True))


class Statistics:
    """The buffers, as views of one vector for each type, so that few operations check or restore them all."""

    def __init__(self, objective: nn.Module, device: torch.device) -> None:
        by_type: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        for buffer in objective.buffers():
            by_type[buffer.dtype].append(buffer)
        self._vectors = [make_views(concatenate(buffers).to(device), buffers) for buffers in by_type.values()]
        # A buffer may hold infinities by design, as an attention mask does.
        self._may_be_infinite = [~vector.isfinite() for vector in self._vectors]

    def copy(self) -> list[Tensor]:
        return [vector.clone() for vector in self._vectors]

    def restore(self, copy: list[Tensor], condition: Tensor | None = None) -> None:
        """Go back to an earlier `copy`, in any case or where a `condition` on the device holds."""
        for vector, before in zip(self._vectors, copy, strict=True):
            vector.copy_(before if condition is None else before.where(condition, vector))

    def are_finite_with(self, loss: Tensor) -> Tensor:
        is_finite = loss.isfinite().all()
        for vector, excused in zip(self._vectors, self._may_be_infinite, strict=True):
            is_finite &= (vector.isfinite() | excused).all()
        return is_finite
