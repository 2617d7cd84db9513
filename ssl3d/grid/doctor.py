"""Checking an installation, and a cluster file, with a tiny real run."""

import shutil
import uuid
from typing import Any

from ssl3d.core.workspace import Workspace
from ssl3d.grid.launch import Launch, Launcher
from ssl3d.grid.plan.ablation import Ablation
from ssl3d.grid.plan.plan import Plan
from ssl3d.grid.slurm.cluster import Cluster
from ssl3d.grid.watch.control import cancel, log_files
from ssl3d.grid.watch.status import is_finished
from ssl3d.runs import Folder
from ssl3d.runs.environment import software


def examine(workspace: Workspace, cluster: Cluster, launcher: Launcher) -> dict[str, Any]:
    """Generate, pretrain under DeepSpeed and probe, on the most ranks that the cluster file gives a run."""
    largest = max([cluster, *map(cluster.for_encoder, cluster.encoders)], key=lambda asked: asked.ranks)
    # A short job starts sooner.
    brief = largest.replace(encoders={}, **({"time": 15, "warning": None} if largest.time > 15 else {}))
    trial = {
        "name": "doctor",
        "encoder": {"name": "transformer", "preset": "tiny"},
        "pretext": {"name": "mae", "preset": "tiny"},
        "dataset": "simpleshape-256",
        "points": 128,
        "engine": "deepspeed",
        "train": {"steps": 10, "batch_size": 4 * brief.ranks, "micro_batch_size": 4},
        "evaluate": {"task": "probe", "dataset": "simpleshape-256", "limit": 64},
    }
    scratch = Workspace(workspace.root / "doctor" / uuid.uuid4().hex[:8])
    launch = Launch(Plan(scratch, Ablation.parse(trial, {}, {})), brief, launcher)
    try:
        launch.go(wait=True)
    finally:
        cancel(scratch, [], None)

    (row,) = launch.rows()
    folder = Folder(scratch.runs / row["id"])
    findings: dict[str, Any] = {"healthy": is_finished(row), "launcher": launch.launcher, **software()}
    findings["free_gigabytes"] = round(shutil.disk_usage(scratch.root).free / 1e9)
    if findings["healthy"] and (result := folder.result()):
        shutil.rmtree(scratch.root, ignore_errors=True)
        return findings | result["environment"]
    cause = row["cause"] or "The job left no trace. Can the compute nodes write to the workspace?"
    return findings | {"cause": cause, "logs": " ".join(map(str, log_files(scratch, folder)))}
