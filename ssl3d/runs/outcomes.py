"""How far runs and evaluations have come, read so that one damaged file hides nothing else."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ssl3d.core.errors import BadInput, Damaged
from ssl3d.runs.folder import Folder, Record

AXES = ("encoder", "pretext", "dataset", "seed")
_HEADLINES = ("svm_accuracy", "miou", "instance_miou", "accuracy", "map", "silhouette")


@dataclass(frozen=True)
class Outcome:
    folder: Folder
    record: Record
    state: str
    result: dict[str, Any]
    """The stored result, which is empty until the work is done."""
    cause: str | None = None

    @property
    def environment(self) -> dict[str, Any]:
        return self.result.get("environment", {})

    @cached_property
    def scores(self) -> dict[str, float]:
        """The result's metrics, led by the one by which its task is usually judged."""
        metrics = self.result.get("metrics", {})
        names = dict.fromkeys([*(name for name in _HEADLINES if name in metrics), *metrics])
        return {name: x for name in names if isinstance(x := metrics[name], int | float) and math.isfinite(x)}

    def baseline(self, who: str) -> dict[str, float]:
        """Return the scores of the `twin` or of `surfels` in a frozen evaluation, if it has them."""
        return self.result.get("baselines", {}).get(who, {})

    @property
    def is_frozen(self) -> bool:
        """Whether this evaluation leaves the encoder's weights as they are."""
        return "train" not in self.record.settings


@contextmanager
def noting(problems: list[str]) -> Iterator[None]:
    """Give up on a file that is damaged, unreadable or of a newer format, and say so in `problems`."""
    try:
        yield
    except (Damaged, BadInput, OSError) as error:
        problems.append(str(error))


def read_outcome(folder: Folder, problems: list[str]) -> Outcome | None:
    """Return where the folder's work stands, or None if it has no record to tell what that work is."""
    record = None
    with noting(problems):
        record = _record(folder)
        result = folder.result()
        if result and isinstance(result["metrics"], dict):
            return Outcome(folder, record, "done", result)
        if (state := folder.state()) == "done" and not result:  # a moment ago
            return read_outcome(folder, problems)
        if state != "running" and folder.file("result").exists():
            raise Damaged(f"{folder.file('result')} is damaged. Repeat the command that made it.")
        return Outcome(folder, record, state, {}, folder.cause())
    return Outcome(folder, record, "failed", {}, problems[-1]) if record else None


def _record(folder: Folder) -> Record:
    record = folder.record()
    if not isinstance(record.settings, dict) or not (record.run or _has_axes(record.settings)):
        raise Damaged(f"{folder.file('record')} is damaged. Repeat the command that made it.")
    return record


def _has_axes(settings: dict[str, Any]) -> bool:
    parts = (settings.get(key) for key in ("encoder", "pretext"))
    return settings.keys() >= set(AXES) and all(isinstance(part, dict) and "name" in part for part in parts)


def read_evaluations(run: Folder, preferred: Collection[str], problems: list[str]) -> dict[str, Outcome]:
    """Return a run's evaluations by name.

    Two share a name once their dataset is packed anew. The one with a `preferred` id counts, else the later.
    """
    outcomes = [outcome for folder in run.evaluations() if (outcome := read_outcome(folder, problems))]
    if len({outcome.record.name for outcome in outcomes}) < len(outcomes):
        outcomes.sort(key=lambda x: (x.record.id in preferred, x.folder.file("record").stat().st_mtime))
    return {outcome.record.name: outcome for outcome in outcomes}
