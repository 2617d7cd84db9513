"""What a training run tells the world: the metric log, the progress file and the progress bar."""

import logging
import math
import os
import resource
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ssl3d.runs import Folder, LoggedStep
from ssl3d.training.monitor import has_collapsed
from ssl3d.training.ranks import World
from ssl3d.training.settings import TrainSettings

log = logging.getLogger(__name__)


class MetricLogger:
    """The writer of a run's curves and progress. It is a context manager, and only rank 0 writes."""

    def __init__(
        self, folder: Folder, settings: TrainSettings, first_step: int, world: World, notes: Mapping[str, Any]
    ) -> None:
        """Prepare to log from `first_step` on. The `notes` go into the progress file as they are."""
        self.folder, self.settings, self.world, self.notes = folder, settings, world, notes
        self.latest: dict[str, float] = {}
        if world.is_main:
            self.file = folder.log.rewind(first_step)
            self.latest = folder.log.latest()
            self._publish(first_step)
        self.began, self.earlier_seconds = time.monotonic(), self.latest.get("seconds", 0.0)
        self.lap = first_step, self.began
        self.published = self.announced = self.began
        console = Console(stderr=True)
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
        shown = world.is_main and console.is_terminal
        self.bar = Progress(*columns, console=console, transient=True, disable=not shown)
        self.task = self.bar.add_task("starting", total=settings.budget, completed=first_step)

    def __enter__(self) -> Self:
        self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.stop()
        if self.world.is_main:
            self.file.close()

    def start_clock(self) -> None:
        """Start timing the rate, of which start-up and compiling are no part."""
        self.lap = self.lap[0], time.monotonic()

    def advance(self) -> None:
        self.bar.advance(self.task)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Leave the time of probing out of the rate."""
        began = time.monotonic()
        yield
        self.lap = self.lap[0], self.lap[1] + time.monotonic() - began

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        if not self.world.is_main:
            return
        now = time.monotonic()
        pace = {
            "clouds_per_second": (step - self.lap[0]) * self.settings.batch_size / (now - self.lap[1]),
            "seconds": self.earlier_seconds + (now - self.began) * self.world.size,
            "memory_gib": _peak_memory(self.world.device) / 2**30,
        }
        self.lap = step, now
        was_collapsed = has_collapsed(self.latest)
        finite = {name: value for name, value in {**metrics, **pace}.items() if math.isfinite(value)}
        self.file.write(LoggedStep(step, time.time(), finite).line())
        self.latest |= finite
        if has_collapsed(self.latest) and not was_collapsed:
            log.warning("Step %d: the representation has collapsed. All clouds get the same features.", step)
        summary = f"loss {metrics['loss']:.4f}, {pace['clouds_per_second']:,.0f} clouds/s"
        self.bar.update(self.task, description=summary)
        if now - self.published > 2 or step == self.settings.budget:
            self.published = now
            self._publish(step)
        if self.bar.disable and now - self.announced > 30:
            self.announced = now
            left = (self.settings.budget - step) * self.settings.batch_size / pace["clouds_per_second"]
            log.info("Step %d of %d: %s, %.0f min left", step, self.settings.budget, summary, left / 60)

    def flush(self, step: int) -> None:
        """Store the curves up to `step` for good, since a run that resumes there does not repeat them."""
        if self.world.is_main:
            os.fsync(self.file.fileno())
            self._publish(step)

    def _publish(self, step: int) -> None:
        progress = {"step": step, "steps": self.settings.budget, "batch_size": self.settings.batch_size}
        progress |= {"ranks": self.world.size}
        self.folder.write(
            "progress",
            {
                **progress,
                "hardware": self.world.hardware(),
                **self.notes,
                "metrics": self.latest,
                "collapsed": has_collapsed(self.latest),
            },
        )


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
