"""AdamW on the flat weights, or on this rank's ZeRO shard of them."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw

from ssl3d.training.flat import FlatModel
from ssl3d.training.ranks import World
from ssl3d.training.settings import TrainSettings


class GuardedAdamW(torch.optim.Optimizer):
    """An AdamW that clips each group on its own and skips a non-finite step, without asking the host.

    Every engine calls `step` once the ranks' gradients are averaged, so all engines behave alike.
    """

    def __init__(self, model: FlatModel, settings: TrainSettings, world: World) -> None:
        super().__init__([model.weights], {"lr": settings.lr})
        self.segments, self.length = model.segments, len(model.weights)
        self.settings, self.world = settings, world
        self.lr = settings.lr
        self.applied_steps = torch.zeros((), device=world.device)
        self.norms = torch.zeros(len(model.group_names), device=world.device)
        self.skipped = torch.zeros((), dtype=torch.bool, device=world.device)

    def adopt_shard(self) -> None:
        """Make the moments. Call it once the engine has put its shard in the weights' place."""
        (self.shard,) = self.param_groups[0]["params"]
        self.is_sharded = len(self.shard) < self.length
        self.offset = self.world.rank * len(self.shard) if self.is_sharded else 0
        self.moments = torch.zeros(2, len(self.shard), device=self.world.device)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        gradient = self.shard.grad
        own = [
            (segment, part) for segment in self.segments if (part := self._own(segment.start, segment.stop))
        ]
        squares = torch.zeros_like(self.norms)
        for segment, part in own:
            squares[segment.group] += gradient[part].dot(gradient[part])
        self.norms = (self.world.reduce(squares) if self.is_sharded else squares).sqrt()
        self.skipped = ~self.norms.isfinite().all()
        found_inf = self.skipped.float()
        excess = ((self.norms + 1e-6) / self.settings.clip).clamp(min=1) if self.settings.clip else None
        for segment, part in own:
            first, second = self.moments[:, part]
            adamw(
                [self.shard[part]],
                [gradient[part]],
                [first],
                [second],
                [],
                [self.applied_steps.clone()],
                fused=True,
                grad_scale=None if excess is None else excess[segment.group],
                found_inf=found_inf,
                lr=self.lr * segment.lr_scale,
                weight_decay=self.settings.weight_decay * segment.decays,
                beta1=0.9,
                beta2=0.999,
                eps=1e-8,
                amsgrad=False,
                maximize=False,
            )
        self.applied_steps += 1 - found_inf

    def _own(self, start: int, stop: int) -> slice | None:
        """Return where that stretch of the weights lies in this rank's shard, or None if it lies outside."""
        start, stop = max(start - self.offset, 0), min(stop - self.offset, len(self.shard))
        return slice(start, stop) if start < stop else None

    def gather_moments(self) -> Tensor:
        """Return both moments (2, W) of all W weights. Every rank must call it."""
        if not self.is_sharded:
            return self.moments
        shards = [torch.empty_like(self.moments) for _ in range(self.world.size)]
        dist.all_gather(shards, self.moments)
        return torch.cat([shard.cpu() for shard in shards], 1)

    def restore(self, moments: Tensor, applied_steps: Tensor) -> None:
        self.moments.copy_(moments[:, self.offset : self.offset + len(self.shard)])
        self.applied_steps.copy_(applied_steps)
