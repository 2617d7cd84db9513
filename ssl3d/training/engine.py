"""One optimiser step of an objective, on any number of ranks, and the state that a checkpoint holds."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager

import torch
from torch import Tensor

from ssl3d.core.errors import Damaged
from ssl3d.core.heartbeat import heartbeat
from ssl3d.core.settings import derive_seed
from ssl3d.data import Batch
from ssl3d.pretexts import Objective, Scalars
from ssl3d.training.accelerator import accelerated
from ssl3d.training.flat import FlatModel
from ssl3d.training.gradients import Gradients
from ssl3d.training.optimiser import GuardedAdamW
from ssl3d.training.ranks import World
from ssl3d.training.settings import EngineSettings, TrainSettings


class Engine:
    """Use it as `with Engine(...).started(...) as engine`."""

    def __init__(self, objective: Objective, settings: TrainSettings, seed: int, world: World) -> None:
        settings.check_ranks(world.size, whole_batch=objective.whole_batch)
        self.objective = objective.to(world.device).train()
        self.settings, self.seed, self.world = settings, seed, world
        share = settings.micro_batches // world.size
        self.own_micro_batches = range(world.rank * share, (world.rank + 1) * share)
        self.model = FlatModel(objective, world.size)
        self.optimiser = GuardedAdamW(self.model, settings, world)
        self.on_gpu = world.device.type == "cuda"
        self.gradients = Gradients(objective, self.model, bf16=settings.uses_bf16(world.device))

    @contextmanager
    def started(
        self, engine: EngineSettings, saved: Mapping[str, Tensor] | None = None
    ) -> Iterator["Engine"]:
        """Hand the weights to Accelerate, after loading the `saved` state if there is one."""
        self.model.share_weights()
        moments = self._load(saved) if saved else None  # This comes first, as ZeRO copies the weights.
        stage = engine.zero_stage(gpu=self.on_gpu, ranks=self.world.size)
        with accelerated(self.model, self.optimiser, stage, self.world) as prepared:
            self.accelerator, self.prepared_model, self.prepared_optimiser = prepared
            self.model.share_weights()
            self.optimiser.adopt_shard()
            if saved and moments is not None:
                self.optimiser.restore(moments, saved["applied_steps"])
            with closing(self.gradients):
                yield self

    def step(self, step: int, batches: Sequence[Batch]) -> Scalars:
        """Train on this rank's micro-batches of `step`. The scalars are their mean, still on the device."""
        statistics = [buffers.clone() for buffers in self.model.statistics]
        scalars, gradient = self._accumulate(step, batches)

        self.optimiser.lr = self.settings.learning_rate(step)
        with heartbeat.waiting():
            self.accelerator.backward(self.prepared_model(gradient))  # DeepSpeed also steps here.
        self.prepared_optimiser.step()
        self.prepared_optimiser.zero_grad()

        skipped = self.optimiser.skipped
        for buffers, before in zip(self.model.statistics, statistics, strict=True):
            torch.where(skipped, before, buffers, out=buffers)
        progress = (step + 1) / self.settings.budget
        for teacher, segment, weights in self.model.averages:
            student = self.model.weights.data[segment.start : segment.stop]
            teacher.update(progress, ~skipped, [(student, weights)])
        self.objective.after_step(progress)
        return scalars

    def _accumulate(self, step: int, batches: Sequence[Batch]) -> tuple[Scalars, Tensor]:
        # Seeding by step and place makes the randomness independent of ranks and restarts.
        seeds = [derive_seed(self.seed, step, place) for place in self.own_micro_batches]
        if len(batches) == 1:
            return self.gradients(batches[0], seeds[0])
        means: Scalars = {}
        gradient = torch.zeros_like(self.model.weights.data)
        for batch, seed in zip(batches, seeds, strict=True):
            output = self.gradients(batch, seed)
            gradient.add_(output.gradient, alpha=1 / len(batches))
            means = {name: means.get(name, 0) + x / len(batches) for name, x in output.scalars.items()}
        return means, gradient

    def gradient_norms(self) -> dict[str, float]:
        """Return each parameter group's gradient norm in the last step, before clipping."""
        names = (f"{group}_grad_norm".lstrip("_") for group in self.model.group_names)
        return dict(zip(names, self.optimiser.norms.tolist(), strict=True))

    def state(self) -> dict[str, Tensor]:
        """Return all tensors by name, to fit any engine and number of ranks. Every rank must call it."""
        state = self._tensors() | {"applied_steps": self.optimiser.applied_steps}
        for order, moment in enumerate(self.optimiser.gather_moments(), 1):
            state |= {f"moment{order}/{name}": part for name, part in self.model.split(moment).items()}
        return state

    def _tensors(self) -> dict[str, Tensor]:
        named = [*self.objective.named_parameters(), *self.objective.named_buffers()]
        return {f"model/{name}": tensor.data for name, tensor in named}

    def _load(self, saved: Mapping[str, Tensor]) -> Tensor:
        """Load the objective's tensors, and return the moments."""
        for name, tensor in self._tensors().items():
            if name not in saved or saved[name].shape != tensor.shape:
                raise Damaged(f"The checkpoint has no fitting '{name}'. Start afresh with --rerun.")
            tensor.copy_(saved[name])
        moments = ([saved[f"moment{order}/{name}"] for name in self.model.members] for order in (1, 2))
        return torch.stack([self.model.concatenate(parts) for parts in moments])
