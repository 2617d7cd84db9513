"""Reading the logs of jobs, and cancelling jobs."""

import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from ssl3d.core.errors import WorkFailed
from ssl3d.core.workspace import Workspace
from ssl3d.grid.jobs.job import dataset_key
from ssl3d.grid.jobs.submissions import Submission
from ssl3d.grid.slurm import commands as slurm
from ssl3d.grid.watch.queue import Queue, SubmittedJob
from ssl3d.runs import Folder, find_folder
from ssl3d.runs.ablations import read_listing

_SECONDS_TO_END = 180


def _keys_in(folder: Folder) -> set[str]:
    return {part.path.name for part in [folder, *folder.evaluations()]}


def log_files(workspace: Workspace, folder: Folder) -> list[Path]:
    """Return the logs of the jobs that worked on a run or evaluation, oldest first, or else its curves."""
    wanted = _keys_in(folder)
    logs = [
        submission.log(index)
        for submission in Submission.all(workspace)
        for index, keys in enumerate(submission.keys)
        if wanted.intersection(keys)
    ]
    return [path for path in logs if path.exists()] or [folder.log.path] * folder.log.path.exists()


def tail(log: Path, lines: int) -> str:
    with log.open(errors="replace") as file:
        return "".join(deque(file, lines))


def cancel(workspace: Workspace, runs: Sequence[str], ablation: str | None) -> int:
    """Stop the jobs of these runs and this ablation, or else all. Count them once they have saved."""
    keys = {key for run in runs for key in _keys_in(find_folder(workspace, run))}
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
