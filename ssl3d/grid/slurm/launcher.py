"""Launching a plan through SLURM, and waiting for it."""

import logging
import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ssl3d.core.errors import BadInput, WorkFailed
from ssl3d.core.locks import locked
from ssl3d.grid.jobs.job import Job, dataset_key
from ssl3d.grid.jobs.submissions import jobs_folder
from ssl3d.grid.launch import Launched, Launcher
from ssl3d.grid.plan.estimate import estimate
from ssl3d.grid.plan.plan import Plan
from ssl3d.grid.plan.remaining import datasets_to_generate, jobs_left
from ssl3d.grid.slurm.arrays import Array, Site, arrays_of
from ssl3d.grid.slurm.cluster import Cluster
from ssl3d.grid.slurm.splitting import split_by_resources
from ssl3d.grid.slurm.submit import check_path, coming_work, settled_queue, submit, useful_jobs
from ssl3d.grid.slurm.watchdog import AT_TIME_LIMIT, NOT_REQUEUED
from ssl3d.grid.watch.causes import cause_of_end
from ssl3d.grid.watch.progress import watching
from ssl3d.grid.watch.queue import Queue, SubmittedJob
from ssl3d.grid.watch.status import hopeless_waits
from ssl3d.runs.lineage import earlier_stage

log = logging.getLogger(__name__)

_SECONDS_OF_DOUBT = 20
"""How long `--wait` allows for SLURM to change its mind about a job that it says can never start."""


class SlurmLauncher(Launcher):
    name = "slurm"

    def __init__(self, plan: Plan, cluster: Cluster, rerun: bool, *, has_slurm: bool) -> None:
        super().__init__(plan, cluster, rerun)
        self.has_slurm = has_slurm
        self.records = plan.records
        self.keys = {*self.records, *map(dataset_key, datasets_to_generate(plan, self.records.values()))}
        self.handed_out: set[str] = set()
        """The work that this call has seen in the queue. If that fails or is cancelled, it stays so."""

    @cached_property
    def site(self) -> Site:
        return Site.ask() if self.has_slurm else Site()

    def queue(self) -> Queue:
        return Queue(self.workspace, ask_slurm=self.has_slurm)

    def forecast(self) -> dict[str, Any]:
        taken = self._taken(useful_jobs(self.workspace, self.queue().live, self.keys))
        whole = jobs_left(self.plan, taken, afresh=self.rerun)
        jobs = split_by_resources(self.plan, whole, taken)
        cost = estimate(self.plan, whole, on_gpu=self.site.fit(self.cluster).gpus > 0)
        return cost._asdict() | {"jobs": len(jobs), "arrays": len(self._arrays(jobs))}

    def scripts(self) -> list[str]:
        """Return the batch scripts that `launch` would submit."""
        jobs = self._jobs(useful_jobs(self.workspace, self.queue().live, self.keys))
        return [array.script(self.workspace) for array in self._arrays(jobs)]

    def launch(self, *, wait: bool) -> Launched:
        if not self.has_slurm:
            raise BadInput("SLURM does not answer here. Launch from a login node, or use --launcher local.")
        launched = self._submit(first=True)
        if not wait:
            return launched
        log.info("Waiting. Ctrl-C ends the wait and leaves the jobs; `ssl3d cancel` stops them.")
        return Launched(launched.jobs + self._wait(launched.left))

    def _taken(self, live: Sequence[SubmittedJob]) -> set[str]:
        """Return the keys of the work that needs no new job."""
        return coming_work(self.workspace, live, self.records) | self.handed_out

    def _jobs(self, live: Sequence[SubmittedJob]) -> list[Job]:
        taken = self._taken(live)
        return split_by_resources(self.plan, jobs_left(self.plan, taken, afresh=self.rerun), taken)

    def _arrays(self, jobs: Sequence[Job]) -> list[Array]:
        check_path(self.workspace)
        return arrays_of(self.plan, jobs, self.cluster, self.site)

    def _submit(self, *, first: bool) -> Launched:
        check_path(self.workspace)
        with locked(jobs_folder(self.workspace)):
            live = settled_queue(self.workspace, self.keys)
            jobs = self._jobs(live)
            room = max(0, self.cluster.max_jobs - len(live)) if self.cluster.max_jobs else len(jobs)
            arrays = self._arrays(jobs[:room])
            if first:
                for array in arrays:
                    array.resources.check_against(self.site.partitions)
                self.enter_plan()
            self.handed_out = self._taken(live)
            submitted = submit(self.workspace, arrays, live)
        self.handed_out.update(*(job.keys for job in submitted))
        return Launched(len(submitted), len(jobs) - len(submitted))

    def _wait(self, left: int) -> int:
        """Wait until none of the plan's jobs is queued, and return how many more were submitted meanwhile.

        Those are the jobs `left` by a full queue, and those that the site did not requeue at their limit.
        """
        began = hopeful = time.monotonic()
        started, fullest = 0, 0
        with watching(self.statuses) as watch:
            while True:
                try:
                    queue = Queue(self.workspace, strict=True)
                except WorkFailed as error:
                    log.warning("%s. Still waiting.", error)
                else:
                    has_room = len(queue.live) < max(1, fullest)
                    if self._take_back_unfinished(queue) or (left and has_room):
                        more, left = self._submit(first=False)
                        started, fullest = started + more, 0
                        if more:
                            continue
                    fullest = max(fullest, len(queue.live))
                    own = [job for job in queue.live if self._is_own(job)]
                    if not (left or own):
                        return started
                    if not (problems := hopeless_waits(own)) or any(job.state == "running" for job in own):
                        hopeful = time.monotonic()
                    elif time.monotonic() - hopeful > _SECONDS_OF_DOUBT:
                        raise WorkFailed(problems[0])
                    watch()
                time.sleep(min(30, 1 + (time.monotonic() - began) / 20))  # The controller is everybody's.

    def _is_own(self, job: SubmittedJob) -> bool:
        return not self.records.keys().isdisjoint(job.keys)

    def _take_back_unfinished(self, queue: Queue) -> bool:
        """Make the work of ended jobs that wanted to go on due again, with all that waited for it."""
        watched = self.handed_out & self.records.keys()
        ended = {job.log: job for key, job in queue.by_key.items() if key in watched and job.state == "ended"}
        cut_off = [
            job for log, job in ended.items() if cause_of_end(log, None) == NOT_REQUEUED[AT_TIME_LIMIT]
        ]
        keys = {key for job in cut_off for key in job.keys}
        for id, record in self.records.items():  # Each comes after those that it waits for.
            if (record.run or earlier_stage(record)) in keys:
                keys.add(id)
        self.handed_out -= keys
        return bool(keys)
