"""The one training loop."""

import logging
from contextlib import closing
from itertools import chain

import torch

from ssl3d.core.errors import WorkFailed
from ssl3d.data import RankSlice, Source
from ssl3d.pretexts import Objective
from ssl3d.runs import Folder
from ssl3d.training.checkpoints import Checkpoints
from ssl3d.training.metric_logger import MetricLogger
from ssl3d.training.monitor import Monitor
from ssl3d.training.ranks import World
from ssl3d.training.settings import EngineSettings, TrainSettings
from ssl3d.training.signals import Stopped, listening

log = logging.getLogger(__name__)


def train(
    objective: Objective,
    source: Source,
    settings: TrainSettings,
    *,
    engine: EngineSettings,
    seed: int,
    folder: Folder,
    world: World,
    monitor: Monitor | None = None,
) -> None:
    """Train `objective` in place, from the folder's newest checkpoint to the end of the budget.

    A signal makes all ranks save at the same step and raise `Stopped`.
    """
    from ssl3d.training.engine import Engine  # planning should not wait for Accelerate's import

    steps = settings.budget
    log_every = settings.log_every or min(50, max(1, steps // 100))
    checkpoints = Checkpoints(folder.checkpoints, settings.checkpoint_every)
    first = world.on_main(checkpoints.newest_whole)
    if first and world.is_main:
        log.info("Resuming at step %d of %d", first, steps)
    metric_logger = MetricLogger(folder, settings, first, world)
    stepper = Engine(objective, settings, seed, world)
    rank_slice = RankSlice(
        seed, settings.micro_batch, settings.micro_batches, stepper.own_micro_batches, first
    )

    with (
        stepper.started(engine, checkpoints.load(first) if first else None),
        closing(source.batches(rank_slice, objective.fields, world.device)) as stream,
        metric_logger.bar,
    ):
        opening = next(stream)
        stepper.speed_up(opening[0])
        skips = SkipCounter(first, int(stepper.optimiser.applied_steps), steps)
        metric_logger.start_clock()

        with listening(deferred=True) as signals:
            for step, batches in zip(range(first + 1, steps + 1), chain([opening], stream), strict=False):
                scalars = stepper.step(step - 1, batches)
                metric_logger.advance()

                probing = monitor is not None and monitor.is_due(step)
                if step % log_every == 0 or step == steps or probing:
                    means = world.reduce(torch.stack(list(scalars.values()))) / world.size
                    metrics = dict(zip(scalars, means.tolist(), strict=True)) | stepper.gradient_norms()
                    metrics["lr"] = stepper.optimiser.lr
                    metrics["skipped_steps"] = skips.count(step, int(stepper.optimiser.applied_steps))
                    if monitor and probing and world.is_main:
                        with metric_logger.aside():
                            metrics |= monitor.probe()
                    metric_logger.write(step, metrics)

                stop, saving = world.highest(signals.received, world.is_main and checkpoints.is_due(step))
                if (stop or saving) and step < steps:
                    state = stepper.state()
                    world.on_main(lambda: checkpoints.save(step, state))  # noqa: B023
                    metric_logger.saved(step)
                    if stop:
                        raise Stopped(stop)


class SkipCounter:
    """Fails a run whose non-finite steps persist: ten in a row, or a twentieth of them all."""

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
