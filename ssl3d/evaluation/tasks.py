"""The tasks that users choose among."""

from ssl3d.core.registry import Registry
from ssl3d.evaluation.fewshot import FewShot
from ssl3d.evaluation.finetune import Finetune
from ssl3d.evaluation.partseg import PartSegmentation
from ssl3d.evaluation.probe import Probe
from ssl3d.evaluation.projection import Projection
from ssl3d.evaluation.retrieval import Retrieval
from ssl3d.evaluation.robustness import Robustness
from ssl3d.evaluation.score import Score
from ssl3d.evaluation.task import Task

TASKS: Registry[Task] = Registry("task")
TASKS.add("probe", Probe)
TASKS.add("finetune", Finetune)
TASKS.add("fewshot", FewShot)
TASKS.add("partseg", PartSegmentation)
TASKS.add("retrieval", Retrieval)
TASKS.add("projection", Projection)
TASKS.add("score", Score)
TASKS.add("robustness", Robustness)
