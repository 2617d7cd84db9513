"""The step for large networks: the engine sees every parameter, and exchanges during the backward pass."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ssl3d.core.heartbeat import heartbeat
from ssl3d.core.internals import zero3_shard
from ssl3d.data import Batch
from ssl3d.layers.forwards import forward_replaced
from ssl3d.layers.memory import Recomputing
from ssl3d.pretexts import Scalars
from ssl3d.training.blocks import parameters_outside_blocks, repeated_blocks
from ssl3d.training.engine.accelerator import accelerated
from ssl3d.training.engine.base import Engine, mean_of
from ssl3d.training.engine.lockstep import in_lockstep
from ssl3d.training.engine.optimiser import GuardedAdamW, ParameterLayout, Piece

T = TypeVar("T")


class Weights(nn.Module):
    """The module that the engine gets. It holds the real parameters, and its `forward` does any `work`."""

    def forward(self, work: Callable[[], T]) -> T:
        return work()


def _holding(module: nn.Module, parameters: Iterable[nn.Parameter]) -> nn.Module:
    for number, parameter in enumerate(parameters):
        module.register_parameter(str(number), parameter)
    return module


class ModuleEngine(Engine):
    """The step on the real module, for plain Accelerate and ZeRO's stages 0 to 2."""

    @contextmanager
    def _prepared(self, speed_up: Callable[[], None] | None) -> Iterator[None]:
        if speed_up:  # The check needs whole weights, so it comes before the engine.
            self.objective.to(self.world.device)
            speed_up()
        self._has_stepped = False
        self.optimiser = GuardedAdamW(self.learners.named.values(), self.learners, self.settings, self.world)
        passes = len(self.division.own_micro_batches)
        with (
            self._shown() as model,
            accelerated(model, self.optimiser, self.strategy, self.world, passes) as self.prepared,
        ):
            self.optimiser.adopt(self._layout())
            for teacher in self.learners.teachers:
                self.averages[teacher] = [(self._held(a), self._held(b)) for a, b in teacher.copy_of.items()]
            yield

    @contextmanager
    def _shown(self) -> Iterator[nn.Module]:
        """Yield the module for the engine. Its order is the network's, which the buckets follow."""
        self.objective.to(self.world.device)
        yield _holding(Weights(), (x for x in self.objective.parameters() if x.requires_grad))

    def _layout(self) -> ParameterLayout:
        if not self.strategy.zero:
            return ParameterLayout.of_parameters(self.learners.named, self.world.device)
        (shard,) = self.optimiser.param_groups[0]["params"]
        return ParameterLayout.of_vector(
            self.learners.named, shard, self.world.rank if self.world.size > 1 else None
        )

    def _held(self, parameter: Tensor) -> Tensor:
        """Return what this rank holds of a parameter between steps."""
        return parameter.data

    def _learn(self, batches: Sequence[Batch], seeds: Sequence[int]) -> Scalars:
        each = []
        for number, (batch, seed) in enumerate(zip(batches, seeds, strict=True), 1):
            with self.prepared.exchanging(number == len(batches)):
                loss, scalars = self.prepared.model(partial(self.gradients.loss, batch, seed))
                # The first backward pass may be slow with no step to compare with, so it counts as work.
                with self._guarding(loss), heartbeat.waiting() if self._has_stepped else nullcontext():
                    self.prepared.backward(loss)
            each.append(scalars)
        self._has_stepped = True
        return mean_of(each)

    def _guarding(self, loss: Tensor) -> AbstractContextManager[None]:
        if not self.optimiser.layout.is_sharded:
            return nullcontext()
        return in_lockstep(loss, list(self.learners.named.values()), self.world)


class ShardedEngine(ModuleEngine):
    """The step for ZeRO's stage 3, under which a rank holds a shard of each parameter.

    DeepSpeed gathers a module's own parameters around its `forward`, but our layers read their children's.
    So it is shown one stand-in for each repeated block, and one module for all that lies outside them.
    """

    @contextmanager
    def _shown(self) -> Iterator[nn.Module]:
        model = _holding(Weights(), parameters_outside_blocks(self.objective))
        self._shapes: dict[Tensor, torch.Size] = {
            parameter: parameter.shape for parameter in self.objective.parameters()
        }
        with ExitStack() as stand_ins:
            for number, block in enumerate(repeated_blocks(self.objective)):
                # Without recomputing, autograd would keep a copy of the block's gathered weights.
                stand_in = _holding(Recomputing(block), block.parameters())
                model.add_module(f"block{number}", stand_in)
                stand_ins.enter_context(forward_replaced(block, stand_in))
            yield model
        self.optimiser.moments.clear()
        for parameter in self._shapes:  # On the other ranks it is left empty.
            parameter.data = self._whole(parameter).cpu()
            vars(parameter).clear()
        try:
            self.objective.to(self.world.device)
        except torch.OutOfMemoryError:  # The host can still save what one GPU cannot hold.
            self.objective.cpu()

    def step(self, step: int, batches: Sequence[Batch]) -> Scalars:
        scalars = super().step(step, batches)
        if self.world.device.type == "cuda":  # DeepSpeed's stream for gathering does not wait for the update.
            torch.cuda.current_stream().synchronize()
        return scalars

    def _layout(self) -> ParameterLayout:
        pieces, offset = [], 0
        for name, parameter in self.learners.named.items():
            pieces.append(self._piece(name, parameter)._replace(offset=offset))
            offset += len(zero3_shard(parameter))
        device = torch.device("cpu") if self.strategy.offload else self.world.device
        return ParameterLayout(pieces, [offset], device, self.world.size > 1)

    def _held(self, parameter: Tensor) -> Tensor:
        return zero3_shard(parameter)

    def _piece(self, name: str, parameter: Any) -> Piece:
        shard = zero3_shard(parameter)
        start = self.world.rank * len(shard)
        return Piece(name, start, shard[: max(0, self._shapes[parameter].numel() - start)])

    def _frozen_pieces(self) -> list[Piece]:
        return [self._piece(name, x) for name, x in self.objective.named_parameters() if not x.requires_grad]

    def with_weights(self, work: Callable[[], T]) -> T | None:
        self.prepared.model.eval()  # DeepSpeed then keeps the order of gathering that it has learnt.
        try:
            with torch.no_grad():
                return self.prepared.model(work)
        finally:
            self.prepared.model.train()

    def _whole(self, tensor: Tensor) -> Tensor:
        if (shape := self._shapes.get(tensor)) is None:
            return tensor.data
        whole = self.world.gather(zero3_shard(tensor))
        return whole[: shape.numel()].view(shape) if self.world.is_main else whole
