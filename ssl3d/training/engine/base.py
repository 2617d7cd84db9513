"""One optimiser step of an objective, on any number of ranks, and the state that a checkpoint holds."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from typing import Self, TypeVar

from torch import Tensor, nn

from ssl3d.core.allocator import returning_freed_memory, trim_memory
from ssl3d.data import Batch
from ssl3d.layers.norm import sharing_statistics
from ssl3d.models.saved_state import SavedState, piece_key
from ssl3d.pretexts import Objective, Scalars, Teacher
from ssl3d.training.engine.accelerator import Prepared
from ssl3d.training.engine.optimiser import GuardedAdamW, Piece
from ssl3d.training.gradients import Gradients
from ssl3d.training.parameters import Learners, Statistics
from ssl3d.training.ranks import World
from ssl3d.training.settings import TrainSettings
from ssl3d.training.strategy import Strategy

T = TypeVar("T")


def mean_of(each: Sequence[Scalars]) -> Scalars:
    return {name: sum(x[name] / len(each) for x in each) for name in each[0]} if each[1:] else each[0]  # type: ignore[misc]


class Engine(ABC):
    """An engine takes the optimiser's steps. Each subclass is one way to do so.

    Use it as `with make_engine(...).started() as engine`.
    """

    optimiser: GuardedAdamW
    prepared: Prepared

    def __init__(
        self, objective: Objective, settings: TrainSettings, seed: int, world: World, strategy: Strategy
    ) -> None:
        self.division = settings.division(world.rank, world.size, whole_batch=objective.whole_batch)
        self.objective, self.settings, self.seed = objective.train(), settings, seed
        self.world, self.strategy = world, strategy
        for parameter in objective.parameters():  # The optimiser works on flat views.
            parameter.data = parameter.data.contiguous()
        self.learners = Learners(objective, world.size)
        self.statistics = Statistics(objective, world.device)
        self.gradients = Gradients(
            objective,
            self.learners,
            self.statistics,
            world.device,
            bf16=settings.uses_bf16(world.device),
            loss_weight=self.division.loss_weight,
            in_regions=strategy.step == "module",
        )
        self.averages: dict[Teacher, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        """For each teacher, pairs of its student's weights and its own."""

    @abstractmethod
    def _prepared(self, speed_up: Callable[[], None] | None) -> AbstractContextManager[None]:
        """Hand the weights to Accelerate, and set `optimiser`, `prepared` and `averages`."""

    @abstractmethod
    def _learn(self, batches: Sequence[Batch], seeds: Sequence[int]) -> Scalars:
        """Go forward and backward over this rank's `batches`, so that the engine has their gradient."""

    @contextmanager
    def started(
        self, saved: SavedState | None = None, speed_up: Callable[[Gradients], None] | None = None
    ) -> Iterator[Self]:
        """Load the `saved` state, let `speed_up` compile or capture the step, and prepare the engine.

        Afterwards the objective has its trained weights on rank 0, and perhaps nowhere else.
        """
        if saved:  # This comes first, as ZeRO copies the weights.
            for name, tensor in (*self.objective.named_parameters(), *self.objective.named_buffers()):
                saved.read_whole(f"model/{name}", tensor.data)
        with (
            returning_freed_memory() if self.strategy.zero else nullcontext(),
            sharing_statistics(self.objective, self.division),
            closing(self.gradients),
            self._prepared(speed_up and partial(speed_up, self.gradients)),
        ):
            if saved:
                saved.read_whole("applied_steps", self.optimiser.applied_steps)
                for piece in self.optimiser.layout.pieces:
                    for order, moment in enumerate(self.optimiser.moments_of(piece), 1):
                        saved.read(f"moment{order}/{piece.name}", piece.start, moment)
                saved.close()
            trim_memory()
            yield self
        for parameter in self.objective.parameters():
            vars(parameter).clear()  # DeepSpeed's notes on a parameter keep all its buffers alive.

    def step(self, step: int, batches: Sequence[Batch]) -> Scalars:
        """Train on this rank's micro-batches of `step`.

        The scalars stay on the device. Their mean over the ranks is that over the whole batch.
        """
        seeds = self.division.seeds(self.seed, step)
        before = self.statistics.copy()
        self.optimiser.begin_step(self.settings.learning_rate(step))
        scalars = self._learn([self.division.own_part(batch) for batch in batches], seeds)
        self.prepared.finish_step()

        skipped, progress = self.optimiser.skipped, self.settings.progress(step + 1)
        self.statistics.restore(before, skipped)
        for teacher, pairs in self.averages.items():
            teacher.update(progress, ~skipped.to(pairs[0][0].device), pairs)
        self.objective.after_step(progress)
        return scalars

    def with_weights(self, work: Callable[[], T]) -> T | None:
        """Let rank 0 do `work` that runs the network between steps. Every rank must call it."""
        return work() if self.world.is_main else None

    def weights_of(self, module: nn.Module) -> dict[str, Tensor]:
        """Return the `state_dict` of a part of the objective, as a copy on rank 0's host.

        Every rank must call it, and the others get nothing.
        """
        whole = ((name, self._whole(x)) for name, x in module.state_dict(keep_vars=True).items())
        return {name: x.to("cpu", copy=True) for name, x in whole if self.world.is_main}

    def _whole(self, tensor: Tensor) -> Tensor:
        return tensor.data

    def gradient_norms(self) -> dict[str, float]:
        """Return each parameter group's gradient norm in the last step, before clipping."""
        names = (f"{group}_grad_norm".lstrip("_") for group in self.learners.group_names)
        return dict(zip(names, self.optimiser.norms.tolist(), strict=True))

    def state(self) -> dict[str, Tensor]:
        """Return this rank's part of a checkpoint, as views. Together the parts fit any engine and ranks."""
        layout, state = self.optimiser.layout, {}
        named = dict(self.objective.named_parameters())

        def add(kind: str, piece: Piece, values: Tensor) -> None:
            if len(values) == named[piece.name].numel() and len(values):
                state[f"{kind}/{piece.name}"] = values.view(named[piece.name].shape)
            elif len(values):
                state[piece_key(f"{kind}/{piece.name}", piece.start)] = values

        if self.world.is_main or layout.is_sharded:
            for piece in [*layout.pieces, *self._frozen_pieces()]:
                add("model", piece, piece.weights)
            for piece in layout.pieces:
                for order, moment in enumerate(self.optimiser.moments_of(piece), 1):
                    add(f"moment{order}", piece, moment)
        if self.world.is_main:
            state |= {f"model/{name}": buffer for name, buffer in self.objective.named_buffers()}
            state["applied_steps"] = self.optimiser.applied_steps
        return state

    def _frozen_pieces(self) -> list[Piece]:
        """Return what this rank saves of the parameters that do not learn, such as a teacher's."""
        named = self.objective.named_parameters() if self.world.is_main else ()
        return [Piece(name, 0, x.data.reshape(-1)) for name, x in named if not x.requires_grad]
