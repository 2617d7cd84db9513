"""How far runs and evaluations have come, read so that one damaged file hides nothing else."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ssl3d.core.errors import BadInput, Damaged
from ssl3d.core.workspace import Workspace
from ssl3d.runs.folder import Folder, Record
from ssl3d.runs.naming import AXES, grouped
from ssl3d.runs.versions import Version, outdated_part

_HEADLINES = ("svm_accuracy", "miou", "instance_miou", "accuracy", "map", "silhouette")


@dataclass(frozen=True)
class Outcome:
    """A run or evaluation as its folder shows it now: its state, and its result or why it failed."""

    folder: Folder
    record: Record
    state: str
    result: dict[str, Any]
    """The stored result, which is empty until the work is done."""
    cause: str | None = None
    remark: str = ""
    """The words that tell an evaluation from others with its record's name."""
    is_outdated: bool = False
    """Whether the evaluation's dataset was packed anew since, or its task's code has changed."""

    @property
    def name(self) -> str:
        return f"{self.record.name} ({self.remark})" if self.remark else self.record.name

    @property
    def version(self) -> Version:
        return Version.of(self.record, self.result)

    @property
    def fingerprint(self) -> str:
        """The version of the data that a run learnt from or an evaluation scored, or "" if it is unknown."""
        return self.record.identity.get("data", {}).get("fingerprint") or self.version.fingerprint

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
        """Whether this evaluation scores the encoder's features, and no network that was trained on it."""
        return self.record.settings.keys().isdisjoint({"train", "after"})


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
        if state != "running" and folder.file("result").exists() and not folder.scores_other_weights():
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


def read_evaluations(
    run: Folder, listed: Collection[str], problems: list[str], forgotten: Collection[str] = ()
) -> dict[str, Outcome]:
    """Return a run's evaluations by `Outcome.name`, which is plain for those of the present data and code.

    An outdated one is left out if it never finished, or if it is not `listed` and has a finished successor.
    """
    workspace, shown = Workspace(run.path.parents[1]), []
    folders = (folder for folder in run.evaluations() if folder.path.name not in forgotten)
    outcomes = (outcome for folder in folders if (outcome := read_outcome(folder, problems)))
    for namesakes in grouped(outcomes, lambda outcome: outcome.record.name).values():
        present, earlier = [], []
        for outcome in namesakes:
            if not (part := outdated_part(workspace, outcome.record, outcome.version)):
                present.append(outcome)
            elif outcome.result:
                earlier.append(replace(outcome, remark=f"earlier {part}", is_outdated=True))
        # Version 0.1.0 did not record what an unfinished evaluation was planned for.
        present = [outcome for outcome in present if outcome.version.fingerprint] or present
        if any(outcome.result for outcome in present):
            earlier = [outcome for outcome in earlier if outcome.record.id in listed]
        shown += _told_apart(present) + _told_apart(earlier)
    return {outcome.name: outcome for outcome in shown}


def _told_apart(outcomes: list[Outcome]) -> list[Outcome]:
    """Add to each remark the first of the data, the code and the id that makes all names differ."""
    extras = [("", x.version.data, x.version.code, f"id {x.record.id}") for x in outcomes]
    for words in zip(*extras, strict=True):
        pairs = zip(outcomes, words, strict=True)
        named = [replace(x, remark=", ".join(filter(None, [x.remark, word]))) for x, word in pairs]
        if len({outcome.name for outcome in named}) == len(named):
            return named
    return outcomes
