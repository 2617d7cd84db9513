"""Where each submitted job stands, as SLURM's queue or the local launcher tells it."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from ssl3d.core.errors import Damaged, WorkFailed
from ssl3d.core.files import read_document
from ssl3d.core.heartbeat import STALL_SECONDS, Beat
from ssl3d.core.stalls import Stall, present_stall, read_beats
from ssl3d.core.workspace import Workspace
from ssl3d.grid.jobs.submissions import FORMAT, Submission
from ssl3d.grid.slurm import commands as slurm

log = logging.getLogger(__name__)

JobState = Literal["queued", "running", "ended"]


@dataclass(frozen=True)
class SubmittedJob:
    submission: Submission
    index: int
    state: JobState
    in_slurm: slurm.Queued | None = None

    @property
    def log(self) -> Path:
        return self.submission.log(self.index)

    @property
    def keys(self) -> Sequence[str]:
        return self.submission.keys[self.index]

    @property
    def needs(self) -> Sequence[str]:
        return self.submission.needs[self.index] if self.submission.needs else ()

    @cached_property
    def stall(self) -> Stall | None:
        group = self.submission.latest_beats(self.index) if self.state == "running" else None
        beats = read_beats(group) if group else {}
        # Until a requeued job's ranks have started, the latest beats are those of its last attempt.
        age = self.in_slurm.seconds if self.in_slurm else math.inf
        beats = {rank: beat for rank, beat in beats.items() if beat.silence <= age}
        if self.state == "running" and not beats and STALL_SECONDS < age < math.inf:
            return Stall(f"No rank has started after {age:.0f} s. A setup line may hang.", is_hopeless=False)
        return present_stall(beats)


class Queue:
    """The state of all of a workspace's jobs at one moment."""

    def __init__(self, workspace: Workspace, *, ask_slurm: bool = True, strict: bool = False) -> None:
        """Read the jobs' states. Unless `strict`, a SLURM that does not answer counts as an empty queue."""
        self.ask_slurm = ask_slurm
        submissions, queued = Submission.all(workspace), {}
        if names := [each.job_name for each in submissions if ask_slurm and not each.is_local]:
            try:
                queued = {(job.name, job.place): job for job in slurm.queue(names)}
            except WorkFailed as error:
                if strict:
                    raise
                self.ask_slurm = False
                log.warning("Going by the files alone. %s", error)
        self.jobs = [job for submission in submissions for job in _jobs_of(submission, queued)]
        """Every job that was ever submitted, oldest first."""
        self.live = [job for job in self.jobs if job.state != "ended"]

    @cached_property
    def by_key(self) -> dict[str, SubmittedJob]:
        """The job that has each run, evaluation or dataset now, or else the last that had it."""
        return {key: job for job in [*self.jobs, *self.live] for key in job.keys}

    def has_dropped(self, writer: Beat) -> bool:
        """Tell whether a process belongs to a job that SLURM has ended, as on a node that it has lost."""
        if not (writer.slurm_job and self.ask_slurm):
            return False
        return self._running is not None and writer.slurm_job not in self._running

    @cached_property
    def _running(self) -> set[str] | None:
        with suppress(WorkFailed):
            return slurm.running_jobs()
        return None


def _jobs_of(submission: Submission, queued: dict[tuple[str, int], slurm.Queued]) -> Iterator[SubmittedJob]:
    name, local = submission.job_name, _local_states(submission)
    for index in range(len(submission.keys)):
        if entry := queued.get((name, index)):
            yield SubmittedJob(submission, index, "running" if entry.state == "RUNNING" else "queued", entry)
        else:
            yield SubmittedJob(submission, index, local.get(index, "ended"))


def _local_states(submission: Submission) -> dict[int, JobState]:
    if submission.is_local and (launcher := Beat.read(submission.launcher_beat)) and launcher.is_alive:
        with suppress(FileNotFoundError, Damaged):
            states = read_document(submission.states, version=FORMAT, remedy="")
            return {
                **dict.fromkeys(states["queued"], "queued"),
                **dict.fromkeys(states["running"], "running"),
            }
    return {}
