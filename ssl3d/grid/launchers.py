"""The choice between the two launchers."""

from typing import Literal

from ssl3d.grid.launch import Launcher
from ssl3d.grid.local.launcher import LocalLauncher
from ssl3d.grid.plan.plan import Plan
from ssl3d.grid.slurm import commands as slurm
from ssl3d.grid.slurm.cluster import Cluster
from ssl3d.grid.slurm.launcher import SlurmLauncher

LauncherName = Literal["auto", "local", "slurm"]


def choose_launcher(name: LauncherName, plan: Plan, cluster: Cluster, *, rerun: bool = False) -> Launcher:
    has_slurm = name != "local" and slurm.answers()
    if has_slurm or name == "slurm":
        return SlurmLauncher(plan, cluster, rerun, has_slurm=has_slurm)
    return LocalLauncher(plan, cluster, rerun, any_size=name == "local")
