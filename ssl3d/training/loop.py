"""The one training loop."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

import torch

from ssl3d.core.errors import WorkFailed
from ssl3d.core.heartbeat import heartbeat
from ssl3d.core.workspace import Workspace
from ssl3d.data import Batch, RankSlice, Source
from ssl3d.pretexts import Objective
from ssl3d.runs import Folder
from ssl3d.training.checkpoints import Checkpoints
from ssl3d.training.ladder import Ladder
from ssl3d.training.metric_logger import MetricLogger
from ssl3d.training.monitor import Monitor
from ssl3d.training.ranks import World
from ssl3d.training.settings import TrainSettings
from ssl3d.training.signals import Stopped, listening
from ssl3d.training.strategy import EngineSettings

if TYPE_CHECKING:
    from ssl3d.training.engine import Engine

log = logging.getLogger(__name__)


def train(
    objective: Objective,
    source: Source,
    settings: TrainSettings,
    *,
    engine: EngineSettings,
    seed: int,
    workspace: Workspace,
    folder: Folder,
    world: World,
    monitor: Monitor | None = None,
    keep: "Callable[[int, Engine], None] | None" = None,
) -> None:
    """Train `objective` in place, from the folder's newest checkpoint to the end of the budget.

    Every rank calls `keep` after each step. Only rank 0 is sure to hold the weights afterwards.
    A signal makes all ranks save at the same step and raise `Stopped`. A rung that fails raises `Restart`.
    """
    from ssl3d.training.engine import make_engine  # Planning should not wait for Accelerate's import.

    checkpoints = Checkpoints(folder.checkpoints, settings.checkpoint_every, world)
    first = world.on_main(checkpoints.newest_whole)
    if first and world.is_main:
        log.info("Resuming at step %d of %d", first, settings.budget)
    ladder = Ladder(objective, settings, engine, workspace, folder, world)
    with MetricLogger(folder, settings, first, world, ladder.report()) as logger, ladder.descending():
        stepper = make_engine(objective, settings, seed, world, ladder.strategy)
        own = stepper.division.own_micro_batches
        rank_slice = RankSlice(seed, settings.micro_batch, settings.micro_batches, own, first)
        with closing(source.batches(rank_slice, objective.fields, world.device)) as stream:
            opening = next(stream)
            example = stepper.division.own_part(opening[0])
            speed_up = partial(ladder.speed_up, example=example) if any(ladder.rung) else None
            with stepper.started(checkpoints.load(first) if first else None, speed_up), closing(checkpoints):
                logger.start_clock()
                heartbeat.work()
                try:
                    _take_steps(stepper, chain([opening], stream), first, checkpoints, logger, monitor, keep)
                finally:
                    heartbeat.work()


def _take_steps(
    stepper: "Engine",
    stream: Iterator[list[Batch]],
    first: int,
    checkpoints: Checkpoints,
    logger: MetricLogger,
    monitor: Monitor | None,
    keep: "Callable[[int, Engine], None] | None",
) -> None:
    world, steps = stepper.world, stepper.settings.budget
    log_every = stepper.settings.log_every or min(50, max(1, stepper.settings.nominal_steps // 100))
    skips = SkipCounter(first, int(stepper.optimiser.applied_steps), steps)
    with listening(deferred=True) as signals:
        for step, batches in zip(range(first + 1, steps + 1), stream, strict=False):
            scalars = stepper.step(step - 1, batches)
            heartbeat.step()
            logger.advance()

            probing = monitor is not None and monitor.is_due(step)
            if step % log_every == 0 or step == steps or probing:
                with heartbeat.waiting():
                    means = (world.reduce(torch.stack(list(scalars.values()))) / world.size).tolist()
                metrics = dict(zip(scalars, means, strict=True)) | stepper.gradient_norms()
                metrics["lr"] = stepper.optimiser.lr
                metrics["skipped_steps"] = skips.count(step, int(stepper.optimiser.applied_steps))
                if monitor and probing:
                    heartbeat.work()
                    with logger.aside(), torch.compiler.set_stance("force_eager"):
                        metrics |= stepper.with_weights(monitor.probe) or {}
                logger.write(step, metrics)

            if keep:
                with logger.aside():
                    keep(step, stepper)
            stop, saving = world.highest(signals.received, checkpoints.is_due(step))
            if (stop or saving) and step < steps:
                logger.flush(step)
                checkpoints.save(step, stepper.state(), is_sharded=stepper.optimiser.layout.is_sharded)
                if stop:
                    checkpoints.wait()
                    world.highest(0)  # The first rank to exit may have the others killed.
                    raise Stopped(stop)


class SkipCounter:
    """A count of non-finite steps, which fails the run at ten in a row or a twentieth of them all."""

    def __init__(self, step: int, applied: int, budget: int) -> None:
        self.last_good, self.applied, self.tolerated = step, applied, min(10, budget)

    def count(self, step: int, applied: int) -> int:
        if applied > self.applied:
            self.last_good, self.applied = step, applied
        skipped = step - applied
        if step - self.last_good >= self.tolerated or skipped >= max(self.tolerated, step / 20):
            raise WorkFailed(
                f"{skipped} of {step} steps had a loss or gradient that is not finite, and were left out. "
                "Check the data, lower train.lr, or set train.clip or train.precision=fp32."
            )
        return skipped
