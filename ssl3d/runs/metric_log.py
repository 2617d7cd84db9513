"""The curves of a run: one line of JSON for each logged step."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO

from pydantic_core import from_json

from ssl3d.core.files import atomically
from ssl3d.runs.archive import read_file


class LoggedStep(NamedTuple):
    step: int
    time: float
    metrics: dict[str, float]

    def line(self) -> str:
        return json.dumps(self._asdict()) + "\n"


def parse(lines: Iterable[bytes]) -> list[LoggedStep]:
    """Return the steps of those lines that are whole."""
    entries = []
    for line in lines:
        with suppress(ValueError, TypeError):
            entries.append(LoggedStep(**from_json(line)))  # twice as fast as the standard parser
    return entries


@dataclass(frozen=True)
class MetricLog:
    path: Path

    def lines(self) -> list[bytes]:
        with suppress(FileNotFoundError):
            return read_file(self.path).splitlines()
        return []

    def read(self, containing: str = "") -> list[LoggedStep]:
        """Return every whole line `containing` that text. One that a kill has cut short is left out."""
        wanted = containing.encode()
        return parse(line for line in self.lines() if wanted in line)

    def latest(self) -> dict[str, float]:
        """Return the last value of each metric."""
        return {name: value for entry in self.read() for name, value in entry.metrics.items()}

    def rewind(self, step: int) -> TextIO:
        """Forget the steps after `step`, which a resumed run repeats, and return the file for appending.

        It is a new file, so whatever an earlier writer still appends goes nowhere.
        """
        kept = [entry.line() for entry in self.read() if entry.step <= step]
        with atomically(self.path) as scratch:
            file = scratch.open("a", buffering=1)
            file.write("".join(kept))
        return file
