"""One run and its evaluations as one MLflow run.

Hidden tags tell how much of each folder has been sent. They are written last, and MLflow ignores a point
that it has, so a sync may be cut off anywhere. A resumed run repeats some steps, whose first values stay.
MLflow can neither change a parameter nor forget a metric, so once the files contradict what was sent, as
after `--rerun`, the MLflow run is replaced.
"""

import json
from dataclasses import dataclass
from typing import Any

from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from ssl3d.core.notation import flatten
from ssl3d.runs.ablations import ListedRun
from ssl3d.tracking.histories import Extent, History, key_for
from ssl3d.tracking.store import Store

ID, OWNER, STAMP = "ssl3d.id", "mlflow.ssl3d.owner", "mlflow.ssl3d.stamp"
_NAME, _SENT = "mlflow.runName", "mlflow.ssl3d.sent."
_STATUS = {"done": "FINISHED", "failed": "FAILED", "running": "RUNNING"}


@dataclass(frozen=True)
class Mirror:
    store: Store
    experiment_id: str
    most_points: int
    """The most points of one curve that one sync sends."""

    def update(
        self, known: str | None, listed: ListedRun, histories: list[History], stamp: str
    ) -> tuple[str, bool]:
        """Return the id of the MLflow run that now shows `histories`, and whether it had to change."""
        client, own = self.store.client, histories[0]
        values = listed.axes | flatten(own.outcome.record.settings)
        parameters = {key_for(key): _text(value) for key, value in values.items()}
        extents = {
            _tag_of(history): history.extent({} if history.evaluation else parameters)
            for history in histories
        }
        names = {_NAME: listed.name or own.outcome.record.name, ID: listed.id, OWNER: self.store.owner}

        run = self._fetch(known)
        if not run or _is_contradicted(run, extents):
            run = self._create(names, own.times()[0], replacing=run)
        for tag, sent in _sent(run).items():  # a log is rewound when its run resumes
            extents[tag] = extents[tag]._replace(step=max(sent.step, extents[tag].step))
        run_id, had = run.info.run_id, run.data.tags
        tags = names | _labels(histories) | {tag: json.dumps(extent) for tag, extent in extents.items()}
        obsolete = [tag for tag in had if tag.startswith("ssl3d.") and tag not in tags]
        has_changed = bool(obsolete) or not tags.items() <= had.items()
        if has_changed:
            self._send(run, histories, parameters)
        for tag in obsolete:
            client.delete_tag(run_id, tag)
        new = [RunTag(tag, value) for tag, value in (tags | {STAMP: stamp}).items() if had.get(tag) != value]
        client.log_batch(run_id, tags=new, synchronous=True)
        return run_id, has_changed

    def remove(self, run_id: str | None) -> None:
        if run := self._fetch(run_id):
            self.store.client.delete_run(run.info.run_id)

    def _send(self, run: Run, histories: list[History], parameters: dict[str, str]) -> None:
        client, run_id, extents = self.store.client, run.info.run_id, _sent(run)
        points, latest = [], []
        for history in histories:
            sent = extents.get(_tag_of(history), Extent())
            for *earlier, last in history.curves(sent.step, self.most_points):
                points += earlier
                latest.append(Metric(*last))
            if history.outcome.result and not sent.result:
                latest += [
                    Metric(key, score, history.times()[1], 0) for key, score in history.scores().items()
                ]
                for picture in sorted(history.outcome.folder.pictures.glob("*.png")):
                    client.log_artifact(run_id, picture, history.evaluation)
        self.store.add_history(run_id, points)
        new = [Param(key, value) for key, value in parameters.items() if key not in run.data.params]
        client.log_batch(run_id, latest, new, synchronous=True)
        client.set_terminated(
            run_id, _STATUS.get(histories[0].outcome.state, "SCHEDULED"), histories[0].times()[1]
        )

    def _fetch(self, run_id: str | None) -> Run | None:
        """Return the MLflow run, or None if there is none or a user has deleted it."""
        try:
            run = self.store.client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def _create(self, tags: dict[str, str], began: int, replacing: Run | None) -> Run:
        """Users' own tags and notes pass on to the new run."""
        if replacing:
            tags = {tag: value for tag, value in replacing.data.tags.items() if "ssl3d." not in tag} | tags
            self.store.client.delete_run(replacing.info.run_id)
        return self.store.client.create_run(self.experiment_id, began, tags)


def _tag_of(history: History) -> str:
    return _SENT + history.outcome.folder.path.name


def _sent(run: Run) -> dict[str, Extent]:
    return {tag: Extent(*json.loads(text)) for tag, text in run.data.tags.items() if tag.startswith(_SENT)}


def _is_contradicted(run: Run, extents: dict[str, Extent]) -> bool:
    return not all(tag in extents and sent.grows_into(extents[tag]) for tag, sent in _sent(run).items())


def _labels(histories: list[History]) -> dict[str, str]:
    """Return the tags for what may change, and so cannot be a parameter."""
    run = histories[0].outcome
    failed = [history.outcome for history in histories if history.outcome.state == "failed"]
    labels = {
        "state": run.state,
        "collapsed": run.result.get("collapsed"),
        "failure": "; ".join(f"{outcome.record.name}: {outcome.cause}" for outcome in failed)[:2000] or None,
        **{
            key: run.environment.get(key)
            for key in ("code", "hardware", "ranks", "torch", "rung", "slurm_job")
        },
    }
    return {f"ssl3d.{key}": _text(value) for key, value in labels.items() if value is not None}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
