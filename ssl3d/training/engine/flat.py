"""The step for small networks: the engine is shown one vector, and is handed its finished gradient.

DeepSpeed does host work for each parameter, which would cost more than such a step itself. With one vector,
forward and backward can replay as a CUDA graph, and a moving average takes a few operations.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ssl3d.core.heartbeat import heartbeat
from ssl3d.data import Batch
from ssl3d.pretexts import Scalars
from ssl3d.training.engine.accelerator import accelerated
from ssl3d.training.engine.base import Engine, mean_of
from ssl3d.training.engine.optimiser import GuardedAdamW, ParameterLayout
from ssl3d.training.parameters import concatenate, make_views


class FlatModel(nn.Module):
    """All learning parameters as one."""

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self.weights = nn.Parameter(weights)

    def forward(self, gradient: Tensor) -> Tensor:
        """Return a loss whose gradient is `gradient`, which is how the engine is handed a finished one."""
        return self.weights.dot(gradient)


class FlatEngine(Engine):
    """The step on one vector, of which all parameters are views."""

    @contextmanager
    def _prepared(self, speed_up: Callable[[], None] | None) -> Iterator[None]:
        self.objective.to(self.world.device)
        members = list(self.learners.named.values())
        model = FlatModel(self.learners.concatenate(members).detach())
        self.optimiser = GuardedAdamW([model.weights], self.learners, self.settings, self.world)
        with accelerated(model, self.optimiser, self.strategy, self.world, passes=1) as self.prepared:
            weights = make_views(model.weights.data, members)  # Only now, since ZeRO moves the vector.
            (shard,) = self.optimiser.param_groups[0]["params"]
            place = self.world.rank if len(shard) < len(weights) else None
            self.optimiser.adopt(ParameterLayout.of_vector(self.learners.named, shard, place))

            for treatment, alike in self.learners.alike.items():
                students = list(alike.values())
                for teacher in treatment.teachers:
                    copies = [teacher.copy_of[student] for student in students]
                    own = make_views(concatenate(copies), copies)
                    self.averages[teacher].append((weights[students[0].storage_offset() :][: len(own)], own))
            if speed_up:
                speed_up()
            yield

    def _learn(self, batches: Sequence[Batch], seeds: Sequence[int]) -> Scalars:
        if len(batches) == 1:
            scalars, gradient = self.gradients(batches[0], seeds[0])
        else:
            each, gradient = [], torch.zeros((), device=self.world.device)
            for batch, seed in zip(batches, seeds, strict=True):
                output = self.gradients(batch, seed)
                gradient = gradient.add(output.gradient, alpha=1 / len(batches))
                each.append({name: value.clone() for name, value in output.scalars.items()})
            scalars = mean_of(each)
        with heartbeat.waiting():
            self.prepared.backward(self.prepared.model(gradient))
        return scalars
