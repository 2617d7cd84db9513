"""AdamW on whatever an engine hands it: the parameters, one flat vector, or this rank's ZeRO shard."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from ssl3d.training.parameters import Learners, Treatment
from ssl3d.training.ranks import World
from ssl3d.training.settings import TrainSettings


class Piece(NamedTuple):
    """The part of a parameter that this rank updates, which may be all of it."""

    name: str
    start: int
    """Where it begins in the flattened parameter."""
    weights: Tensor
    """A view (n) of its present values."""
    holder: int = 0
    """Which of the optimiser's tensors holds it."""
    offset: int = 0
    """Where it begins in that tensor."""


class ParameterLayout(NamedTuple):
    """Where the parameters lie in the tensors that the optimiser is handed."""

    pieces: list[Piece]
    lengths: list[int]
    """The length of each of those tensors."""
    device: torch.device
    is_sharded: bool = False

    @classmethod
    def of_parameters(cls, named: Mapping[str, Tensor], device: torch.device) -> "ParameterLayout":
        pieces = [Piece(name, 0, x.data.view(-1), holder) for holder, (name, x) in enumerate(named.items())]
        return cls(pieces, [len(piece.weights) for piece in pieces], device)

    @classmethod
    def of_vector(cls, named: Mapping[str, Tensor], shard: Tensor, place: int | None) -> "ParameterLayout":
        """Return the layout of parameters that view one vector. `shard` is that, or its part `place`."""
        first, pieces = (place or 0) * len(shard), []
        for name, parameter in named.items():
            offset = int(parameter.storage_offset()) - first
            start, stop = max(0, -offset), min(parameter.numel(), len(shard) - offset)
            if start < stop:
                pieces.append(Piece(name, start, parameter.data.view(-1)[start:stop], 0, offset + start))
        return cls(pieces, [len(shard)], shard.device, place is not None)


class GuardedAdamW(torch.optim.Optimizer):
    """An AdamW that clips each group on its own and skips a non-finite step, without asking the host.

    Every engine calls `step` once the ranks' gradients are averaged, so all engines behave alike.
    """

    def __init__(
        self, tensors: Iterable[Tensor], learners: Learners, settings: TrainSettings, world: World
    ) -> None:
        super().__init__(list(tensors), {"lr": settings.lr})
        self.learners, self.settings, self.world = learners, settings, world
        self.applied_steps = torch.zeros((), device=world.device)
        self._no_norms = torch.full((len(learners.group_names),), torch.nan, device=world.device)
        self._true = torch.ones((), dtype=torch.bool, device=world.device)
        self.begin_step(settings.lr)

    def begin_step(self, lr: float) -> None:
        """Count the step as skipped until `step` is called, since DeepSpeed too may find it not finite."""
        self.lr, self.skipped, self.norms = lr, self._true, self._no_norms

    def adopt(self, layout: ParameterLayout) -> None:
        """Make the moments. Call it once the engine has taken the weights."""
        self.layout = layout
        self.moments = [torch.zeros(2, length, device=layout.device) for length in layout.lengths]
        # Adjacent pieces that are treated alike are updated as one stretch, with the padding that follows.
        ordered = sorted(layout.pieces, key=lambda piece: (piece.holder, piece.offset))
        runs = groupby(ordered, lambda piece: (piece.holder, self.learners.treatments[piece.name]))
        starts = [(holder, treatment, next(run).offset) for (holder, treatment), run in runs]
        self.stretches: dict[Treatment, list[tuple[int, slice]]] = defaultdict(list)
        for index, (holder, treatment, start) in enumerate(starts, 1):
            is_followed = index < len(starts) and starts[index][0] == holder
            self.stretches[treatment].append(
                (holder, slice(start, starts[index][2] if is_followed else None))
            )

    def moments_of(self, piece: Piece) -> Tensor:
        """Return a view (2, n) of both moments."""
        return self.moments[piece.holder][:, piece.offset : piece.offset + len(piece.weights)]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        held, device = self.param_groups[0]["params"], self.layout.device
        weights = [x.view(-1) for x in held]
        gradients = [(torch.zeros_like(x) if x.grad is None else x.grad).reshape(-1) for x in held]

        squares = torch.zeros(len(self.norms), device=device)
        for treatment, stretches in self.stretches.items():
            parts = [gradients[holder][part] for holder, part in stretches]
            squares[treatment.group] += torch.stack([part.dot(part) for part in parts]).sum()
        squares = squares.to(self.world.device)
        self.norms = (self.world.reduce(squares) if self.layout.is_sharded else squares).sqrt()
        self.skipped = ~self.norms.isfinite().all()
        found_inf, clip = self.skipped.float(), self.settings.clip
        excess = ((self.norms + 1e-6) / clip).clamp(min=1).to(device) if clip else None

        for treatment, stretches in self.stretches.items():
            adamw(
                [weights[holder][part] for holder, part in stretches],
                [gradients[holder][part] for holder, part in stretches],
                [self.moments[holder][0, part] for holder, part in stretches],
                [self.moments[holder][1, part] for holder, part in stretches],
                [],
                list(self.applied_steps.to(device).repeat(len(stretches))),
                fused=True,
                grad_scale=None if excess is None else excess[treatment.group],
                found_inf=found_inf.to(device),
                lr=self.lr * treatment.lr_scale,
                weight_decay=self.settings.weight_decay * treatment.decays,
                beta1=0.9,
                beta2=0.999,
                eps=1e-8,
                amsgrad=False,
                maximize=False,
            )
        self.applied_steps += 1 - found_inf
