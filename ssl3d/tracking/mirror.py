"""Sending the content of one run to its MLflow run.

Hidden tags tell how much has been sent. They are written last, and MLflow ignores a point that it has, so a
sync may be cut off anywhere. A resumed run repeats some steps, whose first values stay. MLflow can neither
change a parameter nor forget a metric, so a run that the files contradict, as after `--rerun`, is replaced.
"""

import json
import math

from mlflow.entities import Metric, Param, Run

from ssl3d.tracking import tags
from ssl3d.tracking.content import Content, Extent
from ssl3d.tracking.edits import edits_of, set_tags, tag_changes, with_hashes
from ssl3d.tracking.pictures import Artifact
from ssl3d.tracking.store import Store


def create_run(store: Store, experiment_id: str, content: Content) -> Run:
    origins = {tag: json.dumps(Extent(history.extent.origin)) for tag, history in content.histories.items()}
    return store.client.create_run(experiment_id, content.began, with_hashes(content.tags | origins))


def is_contradicted(run: Run, content: Content) -> bool:
    """Tell whether the MLflow run shows a parameter or a number that the files no longer hold."""
    parameters, metrics = run.data.params, run.data.metrics
    if any(parameters.get(key, value) != value for key, value in content.parameters.items()):
        return True
    for tag, sent in _sent(run, content).items():
        if not (history := content.histories.get(tag)) or not sent.grows_into(history.extent):
            return True
        # An evaluation gets another name once it is outdated.
        is_renamed = sent.result and history.scores and not history.scores.keys() & metrics.keys()
        if is_renamed or not all(math.isclose(metrics.get(key, x), x) for key, x in history.scores.items()):
            return True
    return False


def update_run(store: Store, run: Run, content: Content, budget: int) -> bool:
    """Send what the run lacks, but for its pictures, with about `budget` points. Tell whether it changed."""
    client, mlflow_id, sent = store.client, run.info.run_id, _sent(run, content)
    metrics, extents = list(content.points(sent, budget)), {}
    for tag, history in content.histories.items():
        metrics += [
            Metric(key, score, history.time, 0)
            for key, score in history.scores.items()
            if key not in run.data.metrics
        ]
        # A log is rewound when its run resumes.
        step = max(history.extent.step, sent.get(tag, Extent()).step)
        extents[tag] = json.dumps(history.extent._replace(step=step))
    parameters = [Param(key, x) for key, x in content.parameters.items() if key not in run.data.params]
    changes = tag_changes(run, content.tags | extents)
    if not (metrics or parameters or changes or run.info.status != content.status):
        return False
    client.log_batch(mlflow_id, metrics, parameters, synchronous=True)
    client.set_terminated(mlflow_id, content.status, content.pretraining.time)
    set_tags(client, mlflow_id, changes)
    return True


def missing_pictures(run: Run, content: Content) -> list[Artifact]:
    uploaded = run.data.tags.get(tags.PICTURES, "").split()
    return [picture for picture in content.pictures if picture.hash not in uploaded]


def mark_abandoned(store: Store, run: Run) -> None:
    """Tag an MLflow run whose folder is gone. It stays, since it may be the run's last trace."""
    if run.info.status == "RUNNING":
        store.client.set_terminated(run.info.run_id, "KILLED", run.info.end_time)
    ours = {key: x for key, x in run.data.tags.items() if key not in edits_of(run) and key != tags.WEIGHTS}
    set_tags(store.client, run.info.run_id, tag_changes(run, ours | {tags.STATE: "folder deleted"}))


def _sent(run: Run, content: Content) -> dict[str, Extent]:
    sent = {tag: Extent(*json.loads(x)) for tag, x in run.data.tags.items() if tag.startswith(tags.SENT)}
    if tags.WRITTEN not in run.data.tags:  # Version 0.1.0 hashed the parameters too, and an empty log.
        own = next(iter(content.histories))
        for tag, extent in list(sent.items()):
            if extent.step < 0 or (tag == own and run.info.start_time == content.began):
                sent[tag] = extent._replace(origin="")
            if tag not in content.histories and extent.step < 0 and not extent.result:
                del sent[tag]
    return sent
