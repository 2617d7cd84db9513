"""The one training loop, and pretraining on top of it.

    record = plan_run(workspace, {"encoder": "pointnet", "pretext": "byol", "dataset": "simpleshape-10k"})
    result = pretrain(workspace, record)

A task that trains calls `train` from the work that it gives to `perform`.
"""

from ssl3d.training.loop import train
from ssl3d.training.performing import perform
from ssl3d.training.pretraining import pretrain
from ssl3d.training.ranks import World, join_ranks
from ssl3d.training.run_settings import NotApplicable, RunSettings, control_of, plan_run
from ssl3d.training.settings import TrainSettings
from ssl3d.training.signals import Stopped
from ssl3d.training.strategy import EngineSettings
from ssl3d.training.twin import ensure_twin

__all__ = [
    "EngineSettings",
    "NotApplicable",
    "RunSettings",
    "Stopped",
    "TrainSettings",
    "World",
    "control_of",
    "ensure_twin",
    "join_ranks",
    "perform",
    "plan_run",
    "pretrain",
    "train",
]
