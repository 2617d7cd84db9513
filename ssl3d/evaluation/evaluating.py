"""Doing a planned evaluation: the task, then its baselines and the check for leaks."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from ssl3d.core.errors import BadInput, Busy, WorkFailed
from ssl3d.core.heartbeat import heartbeat
from ssl3d.core.workspace import Workspace
from ssl3d.data import describe
from ssl3d.evaluation.baselines import score_surfels, score_twin
from ssl3d.evaluation.leaks import seen_shapes, shared_shapes
from ssl3d.evaluation.records import is_current, revisions_of, task_of, training_of
from ssl3d.evaluation.score import Score, learnt_shapes, version_of
from ssl3d.evaluation.task import Evaluation, Result
from ssl3d.evaluation.training_task import TrainingTask
from ssl3d.features.shapes import Shapes
from ssl3d.features.store import forget_features
from ssl3d.models import Model, open_model
from ssl3d.models.snapshots import run_of
from ssl3d.runs import Folder, Record
from ssl3d.runs.archive import pack, unpack
from ssl3d.runs.lineage import ancestry, is_given, is_pretrained, start_of, without_step
from ssl3d.runs.shape_scores import FILE, MODEL, SURFELS, TWIN, ShapeFile
from ssl3d.training import World, join_ranks, perform, pretrain
from ssl3d.training.run_settings import plan_given

log = logging.getLogger(__name__)

# Another device or library rounds otherwise, which moves a score by less than this.
_REPRODUCED = 0.005


def evaluate(
    workspace: Workspace, record: Record, rerun: bool = False, model: Model | None = None, floor: bool = True
) -> Result:
    """Do the evaluation, or what is left of it, and return its result. Every rank calls this.

    A `model` from outside is first copied into its run. `floor` scores `surfels` beside a frozen model.
    """
    if model and not run_of(workspace, model):
        pretrain(workspace, plan_given(workspace, model))
    planned = _open(workspace, record)
    if training := _training(planned, record):
        _await(workspace, training)
    if isinstance(planned.task, TrainingTask):
        planned.task.train.check_ranks(planned.world.size)

    def work(folder: Folder, world: World) -> Result:
        # Until the lock was taken, the run could be replaced. From now on that ends the lock.
        evaluation = _open(workspace, record)
        if rerun:
            world.on_main(lambda: forget_features(workspace, evaluation.model.folder))
        if world.is_main:
            log.info("Evaluating %s (%s)", record.name, record.id)
        earlier, began = _training_seconds(folder), time.monotonic()
        result, shapes = _score(evaluation, record, floor)
        if not is_current(record, evaluation.dataset.info):
            raise WorkFailed(f"'{evaluation.dataset_name}' was packed anew meanwhile. Evaluate again.")
        world.on_main(lambda: shapes.write(folder.path / FILE))
        result |= {"weights_sha256": evaluation.model.sha256}
        result |= {"snapshot": step} if (step := record.settings.get("snapshot")) else {}
        return result | {"seconds": earlier + (time.monotonic() - began) * world.size}

    return perform(workspace, record, work, rerun=rerun)


def rescore(workspace: Workspace, record: Record) -> Result:
    """Add to a finished evaluation the baselines and the scores by shape that it lacks. Nothing is trained.

    Its scores stay. One that no longer comes out as stored gets no baseline, since that would be unfair.
    """
    evaluation = _open(workspace, record)
    folder = evaluation.folder
    with folder.locked():
        unpack(folder.path)
        is_trained = folder.model.exists() or any(folder.path.glob("folds/*"))
        if isinstance(evaluation.task, TrainingTask) and not is_trained:
            raise BadInput(f"{folder.model} is missing. Evaluate with --rerun, which trains it again.")
        stored = folder.result() or {"metrics": {}}
        result, shapes = _score(evaluation, record, floor=True)
        for metric, score in stored["metrics"].items():
            if abs(result["metrics"].get(metric, score) - score) > _REPRODUCED:
                result["notes"].append(f"{metric} no longer comes out as stored. Evaluate with --rerun.")
                for by_metric in [*result["baselines"].values(), *shapes.scores.values()]:
                    by_metric.pop(metric, None)
        result = stored | result | {"metrics": result["metrics"] | stored["metrics"]}
        shapes.write(folder.path / FILE)
        folder.write("result", result)
        pack(folder.path)
    return result


def _open(workspace: Workspace, record: Record) -> Evaluation:
    """Open the record's task and model, or refuse them if the data or code has changed since planning."""
    task = task_of(record)
    data = task.source(workspace, describe)
    at = f"@{step}" if (step := record.settings.get("snapshot")) else ""
    model = open_model(workspace.runs / f"{record.run}{at}", workspace)
    code = model.card.encoder.code_version()
    if not is_current(record, data) or record.identity.get("encoder", code) != code:
        raise BadInput(
            f"The dataset or the code has changed since {record.name} was planned. Launch it again."
        )
    world = join_ranks(workspace)
    return Evaluation(task, model, data.name, workspace, Folder.of(workspace, record), world)


def _training(evaluation: Evaluation, record: Record) -> Record | None:
    """Return the evaluation that `after` names, if it is still the one that `record` was planned with."""
    workspace = evaluation.workspace
    training = training_of(workspace, Folder(workspace.runs / str(record.run)).record(), record)
    if training and record.settings["network"]["version"] != version_of(training):
        raise BadInput(f"The data or code of {training.name} has changed since it was planned. Launch again.")
    return training


def _await(workspace: Workspace, training: Record) -> None:
    """Do the `training`, unless it is done or another process does it meanwhile."""
    while True:
        try:
            evaluate(workspace, training)
            return
        except Busy as error:
            log.info("%s Waiting for it.", error)
        while Folder.of(workspace, training).writer():
            heartbeat.progress()
            time.sleep(1)


def _score_network(evaluation: Evaluation, record: Record) -> Result:
    if not (training := _training(evaluation, record)):
        return evaluation.task.run(evaluation)
    network = open_model(Folder.of(evaluation.workspace, training).path, evaluation.workspace)
    return evaluation.task.run(replace(evaluation, model=network)) | {
        "networks": {training.id: network.sha256}
    }


def _score(evaluation: Evaluation, record: Record, floor: bool) -> tuple[Result, ShapeFile]:
    """Run the task on the model and on its baselines, and check the test shapes for leaks."""
    task, world, workspace = evaluation.task, evaluation.world, evaluation.workspace
    run = Folder(workspace.runs / str(record.run)).record()
    baselines: dict[str, Result] = {}
    notes: list[str] = []
    if isinstance(task, TrainingTask):
        result = task.run(evaluation)
    elif isinstance(task, Score):
        result = world.on_main(lambda: _score_network(evaluation, record))
    else:
        result = world.on_main(lambda: task.run(evaluation))
        if is_pretrained(run):
            with _noting("There is no twin, and so no gain.", notes):
                baselines[TWIN] = score_twin(evaluation, run, record.settings.get("snapshot"))
        if floor:
            with _noting("There is no score of surfels.", notes):
                baselines[SURFELS] = evaluation.try_on_main(
                    lambda: score_surfels(evaluation, without_step(record))
                )
                result["floor_points"] = baselines[SURFELS]["points"]

    seen, tested = None, result.pop("tested", None)
    if tested:
        with _noting("Whether the run was pretrained on test shapes is not known.", notes):
            runs = ancestry(workspace, run)
            seen = evaluation.try_on_main(lambda: _seen_by(runs, evaluation, *tested))
            if (origin := runs[-1].settings.get("init")) and not is_given(run):
                notes.append(f"Whether {origin['label']} was pretrained on test shapes is not known.")
            if origin and not seen.any():  # The report then marks the score as not checked.
                seen = None
            else:
                result["seen_shapes"] = int(seen.sum())
    by_shape = {who: scored.pop("by_shape", {}) for who, scored in {MODEL: result, **baselines}.items()}
    data = evaluation.dataset.info
    result |= {
        "baselines": {who: scored["metrics"] for who, scored in baselines.items()},
        "notes": [*result.get("notes", []), *notes],
        "revisions": revisions_of(task, data),
        "splits": data.splits,
        "fingerprint": data.fingerprint,
    }
    return result, ShapeFile(by_shape, seen)


def _seen_by(runs: list[Record], evaluation: Evaluation, splits: list[str], rows: np.ndarray) -> np.ndarray:
    """Tell which tested shapes one of the `runs` has seen, or the trained network that they began with."""
    workspace, dataset = evaluation.workspace, evaluation.dataset
    each = [seen_shapes(workspace, run, dataset, splits, rows) for run in runs]
    if (start := start_of(workspace, runs[-1])).exists() and (
        learnt := learnt_shapes(evaluation, open_model(start))
    ):
        each.append(shared_shapes(workspace, replace(Shapes.of(dataset, splits), rows=rows), learnt))
    return np.any(each, 0)


@contextmanager
def _noting(consequence: str, notes: list[str]) -> Iterator[None]:
    """Turn the failure of a baseline or of the check for leaks into a note, so that the score is kept."""
    try:
        yield
    except (BadInput, WorkFailed) as error:
        notes.append(f"{consequence} {error}")


def _training_seconds(folder: Folder) -> float:
    """Return what earlier attempts spent, in this folder and in those of its folds."""
    logs = folder.path.rglob(folder.log.path.name)
    return sum(Folder(path.parent).log.latest().get("seconds", 0.0) for path in logs)
