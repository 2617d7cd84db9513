"""One run and its evaluations as one MLflow run.

Hidden tags tell how much of each folder has been sent. They are written last, and MLflow ignores a point that
it has, so a sync may be cut off anywhere. MLflow can neither change a parameter nor forget a metric: once the
files contradict what was sent, as after `--rerun`, the MLflow run is replaced.
"""

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from ssl3d.core.notation import flatten
from ssl3d.core.settings import digest
from ssl3d.runs import Entry
from ssl3d.runs.ablations import ListedRun
from ssl3d.runs.outcomes import Outcome, noting
from ssl3d.tracking.store import Point, Store

ID, OWNER, STAMP, _SENT = "ssl3d.id", "mlflow.ssl3d.owner", "mlflow.ssl3d.stamp", "mlflow.ssl3d.sent."
_STATUS = {"done": "FINISHED", "failed": "FAILED", "running": "RUNNING"}


class Sent(NamedTuple):
    """How much of a folder MLflow has."""

    origin: str = ""
    """Differs between two starts of the same work."""
    result: str = ""
    step: int = -1


@dataclass(frozen=True)
class Part:
    """The run itself, or one of its evaluations."""

    outcome: Outcome
    entries: list[Entry]
    is_evaluation: bool

    @classmethod
    def read(cls, outcome: Outcome, problems: list[str], *, is_evaluation: bool) -> "Part":
        entries, path = [], outcome.folder.log.path
        with noting(problems):
            lines = path.read_bytes().count(b"\n") if path.exists() else 0
            entries = outcome.folder.log.read()
            if len(entries) < lines and outcome.state != "running":
                problems.append(f"{path} has damaged lines. The curves leave them out.")
        return cls(outcome, entries, is_evaluation)

    @property
    def has_begun(self) -> bool:
        return bool(self.entries) or self.outcome.state in ("done", "failed")

    def whole(self, fixed: object) -> Sent:
        origin = digest(fixed, self.entries[:1])
        result = digest(self.outcome.result) if self.outcome.result else ""
        return Sent(origin, result, self.entries[-1].step if self.entries else -1)

    def times(self) -> tuple[int, int]:
        """When it began and when it was last heard of, in milliseconds."""
        if self.entries:
            return int(1000 * self.entries[0].time), int(1000 * self.entries[-1].time)
        written = self.outcome.folder.file("result" if self.outcome.result else "record").stat().st_mtime
        return int(1000 * written), int(1000 * written)

    def curves(self, sent: Sent) -> dict[str, list[Point]]:
        """What is new. A resumed run repeats some steps, and their first values stay."""
        curves = defaultdict(list)
        name = self.outcome.record.name
        for step, time, metrics in self.entries:
            if step > sent.step:
                for metric, value in metrics.items():
                    if not self.is_evaluation or metric.endswith("loss"):
                        curves[metric].append((value, int(1000 * time), step))
        prefix = f"{name}/train/" if self.is_evaluation else ""
        named = {prefix + metric: points for metric, points in curves.items()}
        if not sent.result:
            logged = {metric for entry in self.entries for metric in entry.metrics}
            for metric, value in self.outcome.scores.items():
                if self.is_evaluation or metric not in logged:
                    named[f"{name}/{metric}" if self.is_evaluation else metric] = [
                        (value, self.times()[1], 0)
                    ]
        return {(key := key_for(metric)): [(key, *x) for x in points] for metric, points in named.items()}


@dataclass(frozen=True)
class Mirror:
    store: Store
    experiment_id: str
    most_points: int
    """Of one curve, in one sync."""

    def update(self, known: str | None, listed: ListedRun, parts: list[Part], stamp: str) -> tuple[str, bool]:
        """The id of the MLflow run that now shows `parts`, and whether it had to change."""
        client, own = self.store.client, parts[0]
        settings = flatten(own.outcome.record.settings)
        params = {key_for(key): _text(value) for key, value in (listed.axes | settings).items()}
        wholes = {
            _SENT + part.outcome.folder.path.name: part.whole(None if part.is_evaluation else params)
            for part in parts
        }
        run = self._fetch(known)
        if run is None or _is_contradicted(run, wholes):
            run = self._create(listed, own, replacing=run)
        run_id, had = run.info.run_id, run.data.tags
        tags = _labels(parts) | {tag: json.dumps(whole) for tag, whole in wholes.items()}
        tags |= {"mlflow.runName": listed.name, STAMP: stamp}
        new_tags = [RunTag(tag, value) for tag, value in tags.items() if had.get(tag) != value]
        if not new_tags:
            return run_id, False

        history, latest = [], []
        for part, (tag, whole) in zip(parts, wholes.items(), strict=True):
            sent = Sent(*json.loads(had.get(tag, "[]")))
            for points in part.curves(sent).values():
                *earlier, last = _thinned(points, self.most_points)
                history += earlier
                latest.append(Metric(*last))
            if whole.result and not sent.result:
                for picture in sorted(part.outcome.folder.pictures.glob("*.png")):
                    client.log_artifact(
                        run_id, picture, part.outcome.record.name if part.is_evaluation else None
                    )
        self.store.add_history(run_id, history)
        new_params = [Param(key, value) for key, value in params.items() if key not in run.data.params]
        client.log_batch(run_id, latest, new_params, synchronous=True)
        status = _STATUS.get(own.outcome.state, "SCHEDULED")
        if status != run.info.status or history or status != "RUNNING":
            client.set_terminated(run_id, status, own.times()[1])
        for tag in had.keys() - tags.keys():
            if tag.startswith("ssl3d."):
                client.delete_tag(run_id, tag)
        client.log_batch(run_id, tags=new_tags, synchronous=True)
        return run_id, any(tag.key != STAMP for tag in new_tags)

    def remove(self, run_id: str | None) -> None:
        if self._fetch(run_id):
            self.store.client.delete_run(run_id)

    def _fetch(self, run_id: str | None) -> Run | None:
        """None also if a user has deleted it."""
        try:
            run = self.store.client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def _create(self, listed: ListedRun, own: Part, replacing: Run | None) -> Run:
        notes = {}
        if replacing:
            notes = {tag: value for tag, value in replacing.data.tags.items() if "ssl3d." not in tag}
            self.store.client.delete_run(replacing.info.run_id)
        tags = notes | {"mlflow.runName": listed.name, ID: listed.id, OWNER: self.store.owner}
        return self.store.client.create_run(self.experiment_id, own.times()[0], tags)


def key_for(name: str) -> str:
    """`name` in the characters that MLflow accepts. A class may be called anything."""
    key = re.sub(r"[^\w. /-]|(?<![^/])[./]|/$", "_", name)[:240]
    return key if key == name else f"{key}-{digest(name)[:4]}"


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _is_contradicted(run: Run, wholes: dict[str, Sent]) -> bool:
    for tag, text in run.data.tags.items():
        if tag.startswith(_SENT):
            sent, whole = Sent(*json.loads(text)), wholes.get(tag, Sent())
            if sent.origin != whole.origin or sent.result not in ("", whole.result):
                return True
    return False


def _labels(parts: list[Part]) -> dict[str, str]:
    """What may change, and so cannot be a parameter."""
    run = parts[0].outcome
    labels = {"id": run.folder.path.name, "state": run.state, "collapsed": run.result.get("collapsed")}
    labels |= {key: run.environment.get(key) for key in ("code", "hardware", "ranks", "torch")}
    failed = [part.outcome for part in parts if part.outcome.state == "failed"]
    labels["failure"] = "; ".join(f"{x.record.name}: {x.cause}" for x in failed)[:2000] or None
    return {f"ssl3d.{key}": _text(value) for key, value in labels.items() if value is not None}


def _thinned(points: list[Point], most: int) -> list[Point]:
    """Evenly spaced, with both ends."""
    if len(points) <= most:
        return points
    return [points[index * (len(points) - 1) // (most - 1)] for index in range(most)]
