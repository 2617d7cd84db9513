"""Cancelling jobs, and waiting until they have saved."""

import time
from collections.abc import Sequence

from ssl3d.core.errors import WorkFailed
from ssl3d.core.workspace import Workspace
from ssl3d.grid.jobs.job import dataset_key, keys_in
from ssl3d.grid.slurm import commands as slurm
from ssl3d.grid.watch.queue import Queue, SubmittedJob
from ssl3d.runs import find_folder
from ssl3d.runs.ablations import read_listing

_SECONDS_TO_END = 180


def cancel(workspace: Workspace, runs: Sequence[str], ablation: str | None) -> int:
    """Stop the jobs of these runs and this ablation, or else all. Count them once they have saved."""
    keys = {key for run in runs for key in keys_in(find_folder(workspace, run))}
    if ablation:
        for run in read_listing(workspace, ablation).runs:
            keys |= {run.id, dataset_key(run.axes["dataset"]), *(e.id for e in run.evaluations)}

    def live() -> list[SubmittedJob]:
        found = Queue(workspace, strict=True).live
        return [job for job in found if not (runs or ablation) or keys.intersection(job.keys)]

    # The newest go first, so that the end of one job starts none that waits for it.
    chosen, deadline = live()[::-1], time.monotonic() + _SECONDS_TO_END
    slurm.cancel([job.in_slurm.id for job in chosen if job.in_slurm])
    for job in chosen:
        if job.submission.is_local:
            job.submission.cancelled(job.index).touch()
    logs = {job.log for job in chosen}
    while any(job.log in logs for job in live()):
        if time.monotonic() > deadline:
            raise WorkFailed("Some cancelled jobs are still ending. See `ssl3d status`.")
        time.sleep(1)
    return len(chosen)
