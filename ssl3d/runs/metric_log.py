"""The curves of a run: one line of JSON for each logged step."""

import json
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pydantic_core import from_json

from ssl3d.core.files import atomically


class LoggedStep(NamedTuple):
    step: int
    time: float
    metrics: dict[str, float]

    def line(self) -> str:
        return json.dumps(self._asdict()) + "\n"


@dataclass(frozen=True)
class MetricLog:
    path: Path

    def append(self, step: int, metrics: Mapping[str, float]) -> LoggedStep:
        """Add a line, without the values that are not finite."""
        entry = LoggedStep(step, time.time(), {name: x for name, x in metrics.items() if math.isfinite(x)})
        with self.path.open("a") as file:
            file.write(entry.line())
        return entry

    def read(self, containing: str = "") -> list[LoggedStep]:
        """Every whole line `containing` that text. One that is cut short, as by a kill, is left out."""
        entries, wanted = [], containing.encode()
        for line in self.path.read_bytes().splitlines() if self.path.exists() else []:
            if wanted in line:
                with suppress(ValueError, TypeError):
                    entries.append(LoggedStep(**from_json(line)))  # twice as fast as the standard parser
        return entries

    def latest(self) -> dict[str, float]:
        """The last value of each metric."""
        return {name: value for entry in self.read() for name, value in entry.metrics.items()}

    def rewind(self, step: int) -> None:
        """Forget the steps after `step`, which a resumed run is about to repeat."""
        kept = [entry.line() for entry in self.read() if entry.step <= step]
        with atomically(self.path) as scratch:
            scratch.write_text("".join(kept))
