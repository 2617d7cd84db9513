"""The ladder of ways to run a step, none of which changes the experiment.

From the top, a GPU's rungs are compiled and graphed, graphed, and eager; on the real module, compiled and
eager. Beside them, the geometry runs in Triton or else in plain torch, activations are kept or else
recomputed, and weights are whole or else sharded. What fails is written down in the workspace's cache, so
that a grid pays for it once. Then every rank starts a fresh process.
"""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch

from ssl3d import geometry, layers
from ssl3d.core.devices import is_out_of_memory
from ssl3d.core.errors import Restart, WorkFailed, chain_of
from ssl3d.core.stalls import follow_restarts
from ssl3d.core.workspace import Workspace
from ssl3d.data import Batch
from ssl3d.pretexts import Objective
from ssl3d.runs import Folder
from ssl3d.training.gradients import FastPathFailed, Gradients
from ssl3d.training.ranks import World
from ssl3d.training.rung_failures import RungFailures
from ssl3d.training.settings import TrainSettings
from ssl3d.training.strategy import EngineSettings, Machine, Strategy, choose_strategy

log = logging.getLogger(__name__)

TRITON, KEEPING, WHOLE = "triton", "keeping activations", "whole weights"
_PASSING = (errno.ENOSPC, errno.EDQUOT, errno.ESTALE, errno.EIO)
"""Faults of the file system, which say nothing about the network."""


class Rung(NamedTuple):
    compile: bool
    graph: bool

    @property
    def name(self) -> str:
        return "+".join(["compiled"] * self.compile + ["graphed"] * self.graph) or "eager"


def has_fast_path(device: torch.device) -> bool:
    return device.type == "cuda"


def rungs(settings: TrainSettings, device: torch.device, strategy: Strategy) -> list[Rung]:
    """Return the rungs that the settings allow, fastest first."""
    fast, flat = has_fast_path(device), strategy.step == "flat"
    graphs = [False] if not (fast and flat) else [True, False] if settings.graph is None else [settings.graph]
    if settings.compile is not None:
        return [Rung(settings.compile, graph) for graph in graphs]
    # Stage 3 is for weights that do not fit whole, and checking a compiled step needs them whole.
    can_compile = graphs[0] if flat else fast and strategy.zero != 3
    worth_compiling = can_compile and settings.budget >= settings.compile_from
    return [Rung(True, graphs[0])] * worth_compiling + [Rung(False, graph) for graph in graphs]


class Ladder:
    """The choice of how fast a path one training takes. Every rank makes one, and all choose alike."""

    def __init__(
        self,
        objective: Objective,
        settings: TrainSettings,
        engine: EngineSettings,
        workspace: Workspace,
        folder: Folder,
        world: World,
    ) -> None:
        self.settings, self.world = settings, world
        self.whole_batch = objective.whole_batch
        choose = partial(
            choose_strategy,
            objective=objective,
            machine=Machine.of(world),
            bf16=settings.uses_bf16(world.device),
        )
        best = choose(engine, graph=has_fast_path(world.device) and settings.graph is not False)
        self.failures = world.on_main(
            lambda: RungFailures.of(objective, settings, best, workspace, folder, world)
        )
        failed = world.on_main(self.failures.recall)
        self.may_shard = world.size > 1 and engine.may_shard_weights and best.zero != 3
        if self.may_shard and WHOLE in failed:
            best = choose(engine := engine.replace(zero=3), graph=False)

        self.rungs = rungs(settings, world.device, best)
        optional = [*(rung.name for rung in self.rungs[:-1]), KEEPING]
        optional += [TRITON] * (settings.triton is None) + [WHOLE] * self.may_shard
        self.fallbacks = {what: failed[what] for what in optional if what in failed}
        self.rung = next((rung for rung in self.rungs if rung.name not in self.fallbacks), self.rungs[-1])
        self.strategy = choose(engine, graph=self.rung.graph) if best.step == "flat" else best
        self.triton = TRITON not in self.fallbacks and settings.triton is not False

    def report(self) -> dict[str, Any]:
        """Return the `engine`, the `rung`, and the `fallbacks`: all that was left, each with its reason."""
        return {"engine": self.strategy.report(), "rung": self.rung.name, "fallbacks": self.fallbacks}

    @contextmanager
    def descending(self) -> Iterator[None]:
        """Wrap the training. A failure that a lower rung may mend raises `Restart`."""
        for what, reason in self.fallbacks.items() if self.world.is_main else ():
            log.warning("Going without %s: %s To try it again, delete %s", what, reason, self.failures.folder)
        layers.recompute_activations(KEEPING in self.fallbacks)
        geometry.use_triton(self.triton)
        try:
            if self.triton and (fault := geometry.triton_fault(self.world.device)):
                raise geometry.KernelFailed(fault)
            yield
        except geometry.KernelFailed as error:
            if self.settings.triton:
                raise WorkFailed(f"{error} Without train.triton=true, plain torch takes over.") from error
            self._leave(TRITON, error)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._make_room(error)
        finally:
            layers.recompute_activations(False)
            geometry.use_triton(None if self.triton else False)

    def speed_up(self, gradients: Gradients, example: Batch) -> None:
        """Put `gradients` on the chosen rung, checked against the eager step on `example`."""
        is_last = self.rung == self.rungs[-1]
        try:
            with nullcontext() if is_last else self.failures.trying(self.rung.name, self.world.rank):
                gradients.speed_up(example, compile=self.rung.compile, graph=self.rung.graph)
        except FastPathFailed as error:
            if is_last:
                raise WorkFailed(
                    f"{error} Without train.compile=true and train.graph=true, a slower step takes over."
                ) from error
            self._leave(self.rung.name, error)

    def _make_room(self, error: Exception) -> NoReturn:
        if KEEPING not in self.fallbacks:
            self._leave(KEEPING, error, "Out of memory.")
        if self.rung != self.rungs[-1]:  # A graph holds memory of its own.
            self._leave(self.rung.name, error, "Out of memory.")
        if self.may_shard and WHOLE not in self.fallbacks:
            self._leave(WHOLE, error, "Out of memory.")
        remedy = (
            "This loss compares the whole batch, so use more GPUs, or lower train.batch_size or points."
            if self.whole_batch
            else "Use more GPUs, or lower train.micro_batch_size or points."
        )
        raise WorkFailed(f"Out of memory, even with recomputed activations. {remedy}") from error

    def _leave(self, what: str, error: Exception, reason: str | None = None) -> NoReturn:
        follow_restarts()  # If another rank failed first, this one has merely lost it.
        reason = reason or str(error)
        log.warning("Starting again without %s: %s", what, reason, exc_info=error.__cause__)
        is_passing = any(isinstance(cause, OSError) and cause.errno in _PASSING for cause in chain_of(error))
        self.failures.remember(what, reason, for_all=not is_passing)
        raise Restart(f"{reason} The same command goes on without {what}.") from error
