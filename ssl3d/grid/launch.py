"""Doing whatever of a plan is not done: here, or through SLURM."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from filelock import FileLock

from ssl3d.core.errors import BadInput, WorkFailed
from ssl3d.core.wording import counted
from ssl3d.grid.jobs.job import Job
from ssl3d.grid.jobs.submissions import Batch, Ticket, jobs_folder, latest_by_key, live_tickets, tickets
from ssl3d.grid.local import launcher as local
from ssl3d.grid.plan import listing
from ssl3d.grid.plan.estimate import estimate
from ssl3d.grid.plan.plan import Plan
from ssl3d.grid.plan.remaining import jobs_left
from ssl3d.grid.slurm import commands as slurm
from ssl3d.grid.slurm import launcher as submission
from ssl3d.grid.slurm.arrays import Array, arrays_of, fitting_ranks
from ssl3d.grid.slurm.cluster import Cluster
from ssl3d.grid.watch.progress import watching
from ssl3d.grid.watch.status import Row, run_row
from ssl3d.runs import Folder, Record
from ssl3d.runs.outcomes import Outcome, read_outcome

log = logging.getLogger(__name__)

Launcher = Literal["auto", "local", "slurm"]
# What this machine takes on unasked, in hours of training on an H100. A laptop's CPU needs days for either.
_MODEST_WITH_GPUS, _MODEST_WITHOUT = 24, 0.1


@dataclass
class Launch:
    plan: Plan
    cluster: Cluster
    asked: Launcher
    rerun: bool = False

    def __post_init__(self) -> None:
        self.workspace = self.plan.workspace
        self.has_slurm = self.asked != "local" and slurm.answers()
        self.launcher = ("slurm" if self.has_slurm else "local") if self.asked == "auto" else self.asked
        self.ask_slurm = True
        self.handed_out: set[str] = set()
        """The work that this call has seen in the queue. If that fails or is cancelled, it stays so."""

    def forecast(self, *, scripts: bool) -> dict[str, Any]:
        """What `go` would do."""
        live = [ticket for ticket in tickets(self.workspace) if not submission.is_abandoned(ticket)]
        jobs = self._jobs(live)
        document: dict[str, Any] = estimate(self.plan, jobs)._asdict()
        if self.launcher == "local" and not scripts:
            return document | {"jobs": len(self._local_jobs(jobs))}
        arrays = self._arrays(jobs)
        document |= {"jobs": len(jobs), "arrays": len(arrays)}
        return document | ({"scripts": [array.script(self.workspace) for array in arrays]} if scripts else {})

    def go(self, *, wait: bool) -> dict[str, int]:
        """Returns the number of `jobs` started, and of those `left` for a later call by a full queue."""
        if self.launcher == "local":
            return {"jobs": self._run_here(), "left": 0}
        if not self.has_slurm:
            raise BadInput("SLURM does not answer here. Launch from a login node, or use --launcher local.")
        started, left = self._submit(first=True)
        if wait:
            log.info("Waiting. Ctrl-C ends the wait and leaves the jobs; `ssl3d cancel` stops them.")
            started, left = started + self._wait(left), 0
        return {"jobs": started, "left": left}

    def rows(self) -> list[Row]:
        """The plan's runs, as `status` shows them."""
        known = latest_by_key(tickets(self.workspace, ask_slurm=self.ask_slurm))
        return [
            run_row(run.name, self._outcome(run.record), map(self._outcome, run.evaluations.values()), known)
            for run in self.plan.runs.values()
        ]

    def _outcome(self, record: Record) -> Outcome:
        folder = Folder.of(self.workspace, record)
        return (folder.path.exists() and read_outcome(folder, [])) or Outcome(folder, record, "planned", {})

    def _jobs(self, known: Sequence[Ticket]) -> list[Job]:
        # A local launch does not leave work to another: it waits for it, and carries on if that one stops.
        trusted = [t for t in known if t.state != "ended" and (t.entry or self.launcher == "slurm")]
        return jobs_left(
            self.plan, self.handed_out.union(*(ticket.keys for ticket in trusted)), afresh=self.rerun
        )

    def _local_jobs(self, jobs: Sequence[Job]) -> list[Job]:
        for job in jobs:
            if job.kind == "pretrain":
                fitting_ranks(job, Cluster())
        return local.whole_runs(jobs)

    def _arrays(self, jobs: Sequence[Job]) -> list[Array]:
        submission.check_path(self.workspace)
        if not self.has_slurm:
            return arrays_of(jobs, self.cluster, [], 1000)
        return arrays_of(jobs, self.cluster, slurm.partitions(), slurm.largest_array())

    def _lock(self) -> FileLock:
        jobs_folder(self.workspace).mkdir(parents=True, exist_ok=True)
        return FileLock(jobs_folder(self.workspace) / "launch.lock")

    def _enter(self) -> None:
        """The first change to the workspace, once nothing is left to refuse."""
        if self.rerun:
            if any(row["state"] in ("queued", "running", "evaluating") for row in self.rows()):
                raise BadInput("Some of these runs are queued or running. Use `ssl3d cancel` before --rerun.")
            for run in self.plan.runs.values():
                Folder.of(self.workspace, run.record).set_aside(self.workspace)
        listing.store(self.plan)

    def _run_here(self) -> int:
        known = tickets(self.workspace)
        self.ask_slurm = any(ticket.entry for ticket in known)  # else watching need not trouble it
        jobs = self._local_jobs(self._jobs(known))
        if self.asked == "auto":
            self._refuse_large(jobs)
        with self._lock():
            self._enter()
        if jobs:
            batch = Batch.named(self.workspace, "local", [job.keys for job in jobs])
            log.info("Running %s here. Ctrl-C saves and stops.", counted(len(jobs), "job"))
            try:
                with watching(self.rows) as watch:
                    local.run_here(self.workspace, batch, jobs, self.cluster.parallel, watch)
            except KeyboardInterrupt:
                log.info("Stopped. The same command resumes the grid.")
                raise
        return len(jobs)

    def _refuse_large(self, jobs: Sequence[Job]) -> None:
        hours = estimate(self.plan, jobs).gpu_hours
        if hours > _MODEST_WITHOUT and hours > _MODEST_WITH_GPUS * len(local.visible_gpus()):
            raise BadInput(
                f"There is no SLURM here, and these {len(jobs)} runs take about {hours:,.1f} GPU hours; "
                "a CPU takes hundreds of times as long. Launch on a cluster, choose a part with --only, "
                "or insist with --launcher local."
            )

    def _submit(self, *, first: bool) -> tuple[int, int]:
        """The numbers of jobs that went, and that found no room in the queue."""
        submission.check_path(self.workspace)
        with self._lock():
            live = submission.settled_queue(self.workspace)
            jobs = self._jobs(live)
            room = max(0, self.cluster.max_jobs - len(live)) if self.cluster.max_jobs else len(jobs)
            arrays = self._arrays(jobs[:room])
            if first:
                partitions = slurm.partitions(hidden=True)
                for array in arrays:
                    array.resources.check_against(partitions)
                self._enter()
            submitted = submission.submit(self.workspace, arrays, live)
        self.handed_out.update(*(job.keys for job in submitted), *(ticket.keys for ticket in live))
        return len(submitted), len(jobs) - len(submitted)

    def _wait(self, left: int) -> int:
        """Until none of the plan's jobs is queued. Submits those `left` as room comes, and counts them."""
        keys = {record.id for run in self.plan.runs.values() for record in run.records}
        began, started = time.monotonic(), 0
        with watching(self.rows) as watch:
            while True:
                try:
                    live = live_tickets(self.workspace)
                except WorkFailed as error:
                    log.warning("%s. Still waiting.", error)
                else:
                    if not (left or any(keys.intersection(ticket.keys) for ticket in live)):
                        return started
                    if left:
                        more, left = self._submit(first=False)
                        started += more
                    watch()
                time.sleep(min(30, 1 + (time.monotonic() - began) / 20))  # the controller is everybody's
