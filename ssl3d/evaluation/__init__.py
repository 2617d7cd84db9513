"""Downstream tasks, which tell how good an encoder is.

    record = plan_evaluation(workspace, run, {"task": "probe", "dataset": "modelnet40"})
    result = evaluate(workspace, record)

Planning must stay quick, so the tasks import scikit-learn, UMAP and Matplotlib only when they run.
"""

from ssl3d.evaluation.evaluating import evaluate, rescore
from ssl3d.evaluation.records import (
    plan_evaluation,
    plan_model_evaluation,
    task_settings,
    training_of,
    trains,
)
from ssl3d.evaluation.task import Evaluation, Task
from ssl3d.evaluation.tasks import TASKS

__all__ = [
    "TASKS",
    "Evaluation",
    "Task",
    "evaluate",
    "plan_evaluation",
    "plan_model_evaluation",
    "rescore",
    "task_settings",
    "training_of",
    "trains",
]
