"""From what the user wrote to an evaluation's record: its settings, its name and its id."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from ssl3d.core.errors import BadInput, unknown
from ssl3d.core.notation import nest
from ssl3d.core.settings import digest
from ssl3d.core.workspace import Workspace
from ssl3d.data import DatasetInfo, NotPacked, describe
from ssl3d.encoders import ENCODERS, Channels, EncoderSettings
from ssl3d.evaluation.score import Score
from ssl3d.evaluation.task import USUAL_POINTS, Describe, Task
from ssl3d.evaluation.tasks import TASKS
from ssl3d.evaluation.training_task import TrainingTask
from ssl3d.models import Model
from ssl3d.models.snapshots import run_of
from ssl3d.runs import Record
from ssl3d.training import NotApplicable
from ssl3d.training.run_settings import plan_given

# A grid plans the same few evaluations for thousands of runs, so their settings are keyed as JSON text.
_remembered = lru_cache(4096)


def plan_evaluation(
    workspace: Workspace,
    run: Record,
    values: Mapping[str, Any],
    describe: Describe = describe,
    snapshot: int | None = None,
) -> Record:
    """Return the record of an evaluation of a run or of its `snapshot`, which need not be there yet.

    It raises `NotApplicable`, and `NotPacked` once all that can be checked without the data is sound.
    """
    planned = _plan(workspace, run, values, describe)
    trained_with = run.identity.get("encoder", {})
    code = planned.identity["encoder"]
    if trained_with and code != {key: trained_with[key] for key in code if key in trained_with}:
        # The weights now pass through other code than they were trained with, which is a protocol of its own.
        planned = replace(planned, name=f"{planned.name}-encoder{digest(code)[:6]}")
    if snapshot:
        settings = planned.settings | {"snapshot": snapshot}
        planned = replace(planned, name=f"{planned.name}@{snapshot}", settings=settings)
    return replace(planned, id=digest(run.id, planned.name, planned.id), run=run.id)


def plan_model_evaluation(workspace: Workspace, model: Model, values: Mapping[str, Any]) -> Record:
    """Return the record of an evaluation of any model. One that is no run here gets a run that holds it."""
    run, step = run_of(workspace, model) or (plan_given(workspace, model), None)
    return plan_evaluation(workspace, run, values, snapshot=step)


def task_of(record: Record) -> Task:
    """Return a stored evaluation's typed settings. A process parses each set of them once."""
    return _read(_as_text({key: value for key, value in record.settings.items() if key != "snapshot"}))


def is_current(record: Record, data: DatasetInfo) -> bool:
    """Tell whether the dataset and the code are still those that `record` was planned for."""
    task = task_of(record)
    key = digest(task, data.fingerprint, *task.revisions(data))
    return record.id == digest(record.run, record.name, key)


def revisions_of(task: Task, data: DatasetInfo) -> list[str]:
    """Return the words that tell this version of the task's code from the others."""
    code = [f"{key}={value}" for key, value in task.code_version().items() if (key, value) != ("revision", 1)]
    return task.revisions(data) + code


def trains(record: Record) -> bool:
    """Tell whether the evaluation trains a network, or needs another that does."""
    return isinstance(task_of(record), TrainingTask) or bool(record.settings.get("after"))


def training_of(
    workspace: Workspace, run: Record, record: Record, describe: Describe = describe
) -> Record | None:
    """Return the run's evaluation that trains the network which `record` scores, if it names one."""
    task = task_of(record)
    if not (isinstance(task, Score) and task.training):
        return None
    return plan_evaluation(workspace, run, task.training, describe, record.settings.get("snapshot"))


def task_settings(name: str) -> set[str]:
    """Return the keys that a task accepts: groups such as `train`, and dotted keys such as `train.steps`."""
    kind = type(_read(_as_text({"task": name, "dataset": "any"})))
    return {*kind.model_fields, *kind.dotted_keys()} - {"name"}


def _plan(workspace: Workspace, record: Record, values: Mapping[str, Any], describe: Describe) -> Record:
    """Return a record whose id hashes the task and the data, and does not hash the model yet."""
    run, text = record.settings, _as_text(values)
    task = _read(text)
    try:
        data = task.source(workspace, describe)
    except NotPacked as missing:
        _check_fields(task, run, missing.fields)
        raise
    if not data.is_single:
        raise BadInput(
            f"'{task.dataset}' is endless or mixed. Evaluate on one dataset, such as composite-10k."
        )
    defaults = task.defaults(data)
    if isinstance(task, Score):
        defaults |= task.settled(workspace, record, describe, lambda x: _plan(workspace, record, x, describe))
    text = _as_text({**values, **{key: x for key, x in defaults.items() if getattr(task, key) is None}})
    task = _read(text)
    _check_fields(task, run, data.fields)
    task.check(data)

    encoder = _encoder(_as_text(run["encoder"]))
    usual = task.protocol_points if run["points"] >= USUAL_POINTS else run["points"]
    points = task.points or min(usual, data.points)
    if points > data.points:
        raise BadInput(f"points={points}, but '{data.name}' stores {data.points} a cloud. Ask for fewer.")
    if points < run["points"] and points < (fewest := encoder.fewest_points):
        raise (BadInput if task.points else NotApplicable)(
            f"This encoder needs {fewest} points a cloud, and would get {points} from '{data.name}'. "
            "Raise points, or pack the dataset with more."
        )
    seed = run["seed"] if task.seed is None else task.seed
    name, key, settings = _resolve(
        text, _as_text(defaults), points, seed, data.fingerprint, *task.revisions(data)
    )
    version = {"dataset": data.name, "fingerprint": data.fingerprint, "revisions": revisions_of(task, data)}
    return Record(key, name, json.loads(settings), identity=version | {"encoder": encoder.code_version()})


def _as_text(values: Mapping[str, Any]) -> str:
    return json.dumps(values, default=str)


@_remembered
def _read(text: str) -> Task:
    values = nest(json.loads(text))
    if "name" in values:
        raise unknown("setting", "name", ["task"])
    name = values.pop("task", None)
    return TASKS.resolve({**values, "name": name}, prefix="")


@_remembered
def _resolve(text: str, defaults: str, points: int, seed: int, *data: str) -> tuple[str, str, str]:
    """Return the name, the hash and the settings. The name owes nothing to the run, so that runs share it."""
    asked = _read(text)
    protocol = _read(_as_text({"task": asked.name, "dataset": asked.dataset, **json.loads(defaults)}))
    name = f"{asked.dataset}/{'-'.join([asked.name, *asked.variant(protocol)])}"
    task = asked.replace(points=points, seed=seed)
    settings = task.dump()
    return name, digest(task, *data), _as_text({"task": settings.pop("name"), **settings})


@_remembered
def _encoder(text: str) -> EncoderSettings:
    return ENCODERS.resolve(json.loads(text))


def _check_fields(task: Task, run: Mapping[str, Any], fields: frozenset[str]) -> None:
    channels = Channels.of(run["encoder"].get("inputs", "xyz"))
    if absent := channels.lacking(fields):
        raise NotApplicable(
            f"'{task.dataset}' has no {absent}, which a model with inputs={channels} needs. "
            "Choose another dataset, or make it again from a source that has it, with --replace."
        )
    if lacking := task.fields - fields:
        raise NotApplicable(
            f"{task.name} needs the {min(lacking)} of each shape, which '{task.dataset}' does not have. "
            "Use a dataset that does, such as composite-10k."
        )
