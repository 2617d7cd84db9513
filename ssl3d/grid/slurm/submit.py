"""Handing arrays to SLURM, so that a kill at any moment leaves nothing to run twice or never.

An array is written down, submitted on hold, given its dependencies, and then released. The next
launch cancels one that was never released, and any other job that will not do its work.
"""

import logging
import os
import re
import shutil
import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from submitit.core.utils import FailedJobError

import ssl3d
from ssl3d.core.errors import BadInput, WorkFailed
from ssl3d.core.files import atomically
from ssl3d.core.wording import counted
from ssl3d.core.workspace import Workspace
from ssl3d.grid.jobs.job import Job, dataset_key
from ssl3d.grid.jobs.submissions import Submission
from ssl3d.grid.slurm import commands as slurm
from ssl3d.grid.slurm.arrays import Array, frozen_code
from ssl3d.grid.slurm.rank import run_rank
from ssl3d.grid.slurm.script import executor
from ssl3d.grid.watch.queue import Queue, SubmittedJob
from ssl3d.runs import Folder, Record

log = logging.getLogger(__name__)

# sbatch tells a full queue from a bad request by its words alone.
_CAPPED = re.compile("MaxSubmit|GrpSubmit|temporarily unavailable")
_SECONDS_TO_COMPLETE = 45


def check_path(workspace: Workspace) -> None:
    if odd := re.search(r"[%:\\\x00-\x1f]", str(workspace.root)):
        raise BadInput(
            f"SLURM jobs cannot use a workspace whose path has {odd[0]!r}. Rename {workspace.root}."
        )


def coming_work(
    workspace: Workspace, jobs: Sequence[SubmittedJob], records: Mapping[str, Record]
) -> set[str]:
    """Return the keys of the work that those jobs will do. A running job does not retry what has failed.

    An evaluation's folder is found only through its record, so without one it counts as coming.
    """

    def has_failed(key: str) -> bool:
        folder = Folder.of(workspace, records[key]) if key in records else Folder(workspace.runs / key)
        return folder.state() == "failed"

    return {key for job in jobs for key in job.keys if job.state == "queued" or not has_failed(key)}


def useful_jobs(
    workspace: Workspace, live: Sequence[SubmittedJob], own: Collection[str]
) -> list[SubmittedJob]:
    """Return the `live` jobs that will do their work. Only the launch's `own` work is found hopeless."""

    def will_start(job: SubmittedJob) -> bool:
        if not job.in_slurm:
            return True
        abandoned = job.in_slurm.held and not job.submission.released.exists()
        doubtful = job.in_slurm.is_hopeless or job.in_slurm.state == "COMPLETING"
        return not (abandoned or (doubtful and any(key in own for key in job.keys)))

    starting = [job for job in live if will_start(job)]
    coming = coming_work(workspace, starting, {})

    def will_be_there(key: str) -> bool:
        is_dataset = key.startswith(dataset_key(""))  # Any job generates what it lacks.
        return is_dataset or key in coming or bool(Folder(workspace.runs / key).result())

    return [job for job in starting if all(map(will_be_there, job.needs))]


def settled_queue(workspace: Workspace, own: Collection[str]) -> list[SubmittedJob]:
    """Cancel the jobs that will not do their work, and return the others. The caller holds the lock."""
    live, deadline = Queue(workspace, strict=True).live, time.monotonic() + _SECONDS_TO_COMPLETE
    # Whether a completing job has ended or comes back shows only afterwards, and it may still be saving.
    waiting = _completing(live)
    while waiting and time.monotonic() < deadline:
        time.sleep(1)
        live = Queue(workspace, strict=True).live
        waiting &= _completing(live)
    useful = useful_jobs(workspace, live, own)
    kept = {job.log for job in useful}
    if useless := [job.in_slurm.id for job in reversed(live) if job.in_slurm and job.log not in kept]:
        log.info("Cancelling %s that would not have done any work.", counted(len(useless), "job"))
        slurm.cancel(useless)
    return useful


def _completing(live: Sequence[SubmittedJob]) -> set[str]:
    return {job.in_slurm.id for job in live if job.in_slurm and job.in_slurm.state == "COMPLETING"}


def submit(workspace: Workspace, arrays: Sequence[Array], live: Sequence[SubmittedJob]) -> list[Job]:
    """Submit the arrays, as far as the site's cap on queued jobs allows, and return the jobs that went."""
    ids = {key: job.in_slurm.id for job in live if job.in_slurm for key in job.keys}
    pending, submitted = deque(arrays), list[Job]()
    if pending:
        _freeze_code(workspace)
    while pending:
        array = pending.popleft()
        if _submit_array(workspace, array, ids):
            submitted += array.jobs
        elif len(array.jobs) > 1:
            pending.extendleft(reversed(array.split((len(array.jobs) + 1) // 2)))
        else:
            break
    return submitted


def _freeze_code(workspace: Workspace) -> None:
    if not (target := frozen_code(workspace)).exists():
        with atomically(target) as scratch:
            # The caches come along, which spares each job the compiling of numba's kernels.
            left_out = shutil.ignore_patterns("configs", "*.tmp.*", "*.pyc.*")
            shutil.copytree(Path(ssl3d.__file__).parent, scratch / "ssl3d", ignore=left_out)


def _submit_array(workspace: Workspace, array: Array, ids: dict[str, str]) -> bool:
    """Submit it and add its jobs' ids to `ids`. Return False if the queue has no room for it."""
    submission = array.submission(workspace)
    submission.write()
    works = [partial(run_rank, workspace, Submission(submission.path), job) for job in array.jobs]
    try:
        with _clean_environment():
            handles = executor(submission, array.resources, frozen_code(workspace)).submit_array(works)
    except FailedJobError as error:
        if _CAPPED.search(str(error)):
            submission.remove()
            return False
        reason = " ".join(str(error).split())
        raise WorkFailed(
            f"SLURM refused the job: {reason}. Correct the cluster file, and launch again."
        ) from None

    # Each job waits for its own needs, and then looks whether they were met. `aftercorr` would pair jobs
    # by their place in two arrays, which a later launch cannot keep.
    followers = defaultdict(list)
    for job, handle in zip(array.jobs, handles, strict=True):
        followers[":".join(sorted({ids[key] for key in job.needs if key in ids}))].append(handle.job_id)
        ids.update(dict.fromkeys(job.keys, handle.job_id))
        for record in job.records:
            Folder.of(workspace, record).forget_failure()
    number = handles[0].job_id.partition("_")[0]
    try:
        for needs, members in followers.items():
            if needs:
                slurm.call("scontrol", "update", f"JobId={','.join(members)}", f"Dependency=afterany:{needs}")
        slurm.call("scontrol", "release", number)
    except WorkFailed as error:
        slurm.cancel([number])
        raise WorkFailed(f"{error}. Check the cluster file, and launch again.") from None
    submission.released.touch()
    log.info("Submitted %s to %s, as job %s.", counted(len(handles), "task"), array.jobs[0].kind, number)
    return True


@contextmanager
def _clean_environment() -> Iterator[None]:
    """Hide the shell's SLURM defaults, since submitit calls sbatch with this process's environment."""
    removed = {key: os.environ.pop(key) for key in os.environ.keys() - slurm.clean_environment().keys()}
    try:
        yield
    finally:
        os.environ.update(removed)
