"""What the folder of a run, or of one of its evaluations, has to give to MLflow."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from ssl3d.core.settings import digest
from ssl3d.runs import Folder, LoggedStep
from ssl3d.runs.outcomes import Outcome, noting, read_evaluations, read_outcome
from ssl3d.runs.shape_scores import TWIN
from ssl3d.tracking.store import Point


class Extent(NamedTuple):
    """How much of a history there is, in the files or in MLflow."""

    origin: str = ""
    """This differs between two starts of the same work."""
    result: str = ""
    step: int = -1

    def grows_into(self, later: "Extent") -> bool:
        return self.origin == later.origin and self.result in ("", later.result)


@dataclass(frozen=True)
class History:
    outcome: Outcome
    entries: list[LoggedStep]

    @property
    def evaluation(self) -> str | None:
        """The evaluation's name, or None for a run."""
        return self.outcome.record.name if self.outcome.record.run else None

    @property
    def has_begun(self) -> bool:
        return bool(self.entries) or self.outcome.state in ("done", "failed")

    def extent(self, parameters: dict[str, str]) -> Extent:
        result = digest(self.outcome.result) if self.outcome.result else ""
        return Extent(
            digest(parameters, self.entries[:1]), result, self.entries[-1].step if self.entries else -1
        )

    def times(self) -> tuple[int, int]:
        """Return when it began and when it was last heard of, in milliseconds."""
        if self.entries:
            return int(1000 * self.entries[0].time), int(1000 * self.entries[-1].time)
        written = self.outcome.folder.file("result" if self.outcome.result else "record").stat().st_mtime
        return int(1000 * written), int(1000 * written)

    def scores(self) -> dict[str, float]:
        """Return the metrics of the result that no curve ends in, the main one first."""
        if self.evaluation:
            twin = self.outcome.baseline(TWIN)
            gains = {
                f"{name}_gain": x - twin[name] for name, x in self.outcome.scores.items() if name in twin
            }
            return {
                key_for(f"{self.evaluation}/{name}"): x for name, x in (self.outcome.scores | gains).items()
            }
        logged = {name for entry in self.entries for name in entry.metrics}
        return {key_for(name): x for name, x in self.outcome.scores.items() if name not in logged}

    def curves(self, after: int, most: int) -> list[list[Point]]:
        """Return each curve's points `after` a step: at `most` that many, evenly spaced, with both ends."""
        logged = defaultdict(list)
        for entry in self.entries:
            if entry.step > after:
                for name in entry.metrics:
                    logged[name].append(entry)
        curves = []
        for name, entries in logged.items():
            if self.evaluation and not name.endswith("loss"):
                continue  # the rates and memory of twenty evaluations would bury the scores
            key = key_for(f"{self.evaluation}/train/{name}" if self.evaluation else name)
            if len(entries) > most:
                entries = [entries[index * (len(entries) - 1) // (most - 1)] for index in range(most)]
            curves.append([(key, x.metrics[name], int(1000 * x.time), x.step) for x in entries])
        return curves


def read_histories(folder: Folder, preferred: Collection[str], problems: list[str]) -> list[History]:
    """Return the run and then its evaluations that have begun, or nothing if it has no sound record."""
    if not folder.file("record").exists() or not (run := read_outcome(folder, problems)):
        return []
    evaluations = [_read_history(x, problems) for x in read_evaluations(folder, preferred, problems).values()]
    return [_read_history(run, problems), *(history for history in evaluations if history.has_begun)]


def _read_history(outcome: Outcome, problems: list[str]) -> History:
    entries, log = [], outcome.folder.log
    with noting(problems):
        lines = log.path.read_bytes().count(b"\n") if log.path.exists() else 0
        entries = log.read()
        if len(entries) < lines and outcome.state != "running":
            problems.append(f"{log.path} has damaged lines. The curves leave them out.")
    return History(outcome, entries)


def key_for(name: str) -> str:
    """Return `name` as MLflow accepts it, and still unique. A class may be called anything."""
    key = re.sub(r"[^\w. /-]|(?<![^/])[./]|/$", "_", name)[:240]
    return key if key == name else f"{key}-{digest(name)[:4]}"
