"""Reading the logs of jobs, and cancelling jobs."""

import time
from collections.abc import Sequence
from pathlib import Path

from ssl3d.core.errors import WorkFailed
from ssl3d.core.workspace import Workspace
from ssl3d.grid.jobs.job import dataset_key
from ssl3d.grid.jobs.submissions import Ticket, live_tickets, tickets
from ssl3d.grid.slurm import commands as slurm
from ssl3d.runs import Folder, find_folder
from ssl3d.runs.ablations import read_listing

_PATIENCE = 180


def _keys_in(folder: Folder) -> set[str]:
    return {part.path.name for part in [folder, *folder.evaluations()]}


def log_files(workspace: Workspace, folder: Folder) -> list[Path]:
    """Those of the jobs that worked on a run or evaluation, oldest first. Without any, its metric log."""
    keys = _keys_in(folder)
    logs = [ticket.log for ticket in tickets(workspace) if keys.intersection(ticket.keys)]
    return [path for path in logs if path.exists()] or [folder.log.path] * folder.log.path.exists()


def cancel(workspace: Workspace, runs: Sequence[str], ablation: str | None) -> int:
    """Stop the jobs of these runs and this ablation, or else all, and wait until they have saved."""
    keys = {key for run in runs for key in _keys_in(find_folder(workspace, run))}
    if ablation:
        for run in read_listing(workspace, ablation).runs:
            keys |= {run.id, dataset_key(run.axes["dataset"]), *(e.id for e in run.evaluations)}

    def live() -> list[Ticket]:
        found = live_tickets(workspace)
        return [ticket for ticket in found if not (runs or ablation) or keys.intersection(ticket.keys)]

    # Newest first, so that the end of one job starts none that waits for it.
    chosen, deadline = live()[::-1], time.monotonic() + _PATIENCE
    slurm.cancel([ticket.entry.id for ticket in chosen if ticket.entry])
    for ticket in chosen:
        if ticket.batch.is_local:
            ticket.batch.cancelled(ticket.index).touch()
    logs = {ticket.log for ticket in chosen}
    while any(ticket.log in logs for ticket in live()):
        if time.monotonic() > deadline:
            raise WorkFailed("Some cancelled jobs are still ending. See `ssl3d status`.")
        time.sleep(1)
    return len(chosen)
