"""Launching a plan on this machine."""

import logging
from typing import Any

from ssl3d.core.devices import visible_gpus
from ssl3d.core.errors import BadInput
from ssl3d.core.locks import locked
from ssl3d.core.wording import counted
from ssl3d.grid.jobs.job import Job
from ssl3d.grid.jobs.submissions import jobs_folder
from ssl3d.grid.launch import Launched, Launcher
from ssl3d.grid.local.pool import Pool, ranks_here
from ssl3d.grid.plan.estimate import estimate, gpu_hours
from ssl3d.grid.plan.plan import Plan
from ssl3d.grid.plan.remaining import jobs_left
from ssl3d.grid.slurm.cluster import Cluster
from ssl3d.grid.watch.progress import watching
from ssl3d.grid.watch.queue import Queue

log = logging.getLogger(__name__)

# What this machine takes on unasked, in hours of training on an H100. A laptop's CPU needs days for either.
_MODEST_WITH_GPUS, _MODEST_WITHOUT = 24, 0.1


class LocalLauncher(Launcher):
    """The launcher for this machine. If another process is writing a run, it waits and then carries on."""

    name = "local"

    def __init__(self, plan: Plan, cluster: Cluster, rerun: bool, *, any_size: bool) -> None:
        super().__init__(plan, cluster, rerun)
        self.any_size = any_size

    def queue(self) -> Queue:
        return Queue(self.workspace, ask_slurm=False)

    def forecast(self) -> dict[str, Any]:
        jobs = self._jobs()
        return estimate(self.plan, jobs, on_gpu=bool(visible_gpus()))._asdict() | {"jobs": len(jobs)}

    def launch(self, *, wait: bool) -> Launched:
        jobs = self._jobs()
        if not self.any_size:
            self._refuse_large(jobs)
        pool = Pool(self.plan, jobs, self.cluster) if jobs else None
        with locked(jobs_folder(self.workspace)):
            self.enter_plan()
        if pool:
            log.info("Running %s here. Ctrl-C saves and stops.", counted(len(jobs), "job"))
            try:
                with watching(self.statuses) as watch:
                    pool.run(watch)
            except KeyboardInterrupt:
                log.info("Stopped. The same command resumes the grid.")
                raise
        return Launched(len(jobs))

    def _jobs(self) -> list[Job]:
        jobs = jobs_left(self.plan, taken=(), afresh=self.rerun)
        ranks_here(self.plan, jobs, self.cluster)  # It refuses a run that this machine cannot divide.
        return jobs

    def _refuse_large(self, jobs: list[Job]) -> None:
        hours = gpu_hours(self.plan, jobs)
        if hours > _MODEST_WITHOUT and hours > _MODEST_WITH_GPUS * len(visible_gpus()):
            raise BadInput(
                f"There is no SLURM here, and these {len(jobs)} runs take about {hours:,.1f} GPU hours; "
                "a CPU takes hundreds of times as long. Launch on a cluster, choose a part with --only, "
                "or insist with --launcher local."
            )
