"""Finding and reading the logs of jobs."""

from collections import deque
from pathlib import Path

from ssl3d.core.workspace import Workspace
from ssl3d.grid.jobs.job import keys_in
from ssl3d.grid.jobs.submissions import Submission
from ssl3d.runs import Folder


def log_files(workspace: Workspace, folder: Folder) -> list[Path]:
    """Return the logs of the jobs that worked on a run or evaluation, oldest first, or else its curves."""
    wanted = keys_in(folder)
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
