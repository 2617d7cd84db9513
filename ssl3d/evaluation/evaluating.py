"""Doing a planned evaluation."""

import logging
import time

from ssl3d.core.errors import BadInput
from ssl3d.core.workspace import Workspace
from ssl3d.data import describe, open_dataset
from ssl3d.evaluation.planning import is_current, task_of
from ssl3d.evaluation.task import Result, Trial
from ssl3d.evaluation.training_task import TrainingTask
from ssl3d.models import Model, open_model
from ssl3d.runs import Folder, Record
from ssl3d.training import World, join_ranks, perform

log = logging.getLogger(__name__)


def evaluate(workspace: Workspace, record: Record, rerun: bool = False, model: Model | None = None) -> Result:
    """Do the evaluation, or what is left of it, and return its result. Every rank calls this.

    `model` is needed only where the record belongs to no run.
    """
    task = task_of(record)
    data = task.source(workspace, describe)
    if not is_current(record, data):
        raise BadInput(
            f"The dataset or the code has changed since {record.name} was planned. Launch it again."
        )
    if isinstance(task, TrainingTask):
        task.train.check_ranks(join_ranks(workspace).size)
    subject = model or open_model(workspace.runs / str(record.run), workspace)

    def work(folder: Folder, world: World) -> Result:
        if world.is_main:
            log.info("Evaluating %s (%s)", record.name, record.id)
        trial = Trial(task, subject, open_dataset(workspace, data.name), workspace, folder, world)
        earlier, began = _training_seconds(folder), time.monotonic()
        result = task.run(trial) if isinstance(task, TrainingTask) else world.on_main(lambda: task.run(trial))
        seconds = earlier + (time.monotonic() - began) * world.size
        return result | {"seconds": seconds, "splits": data.splits, "fingerprint": data.fingerprint}

    return perform(workspace, record, work, rerun=rerun)


def _training_seconds(folder: Folder) -> float:
    """What earlier attempts spent, in this folder and in those of its folds."""
    logs = folder.path.rglob(folder.log.path.name)
    return sum(Folder(path.parent).log.latest().get("seconds", 0.0) for path in logs)
