"""The process that a batch script runs beside srun. Its exit status tells the script whether to requeue.

It stands outside the job's step, so it goes on when every rank is frozen. It imports no torch.
"""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from ssl3d.core.heartbeat import beat_seconds
from ssl3d.core.stalls import StallWatch
from ssl3d.grid.jobs.submissions import Submission

AT_TIME_LIMIT, STALLED = 75, 76
NOT_REQUEUED = {
    AT_TIME_LIMIT: "It saved at its time limit, but was not requeued. Launch again, as --wait does.",
    STALLED: "It stalled, and the site did not requeue it. Launch again to resume.",
}
"""For each status that asks for a requeue, the cause of the job's failure where that is refused."""
_LOOKS_A_BEAT = 20


def this_attempt() -> tuple[int, int]:
    """Return the index of this process's job in its submission, and how often SLURM has restarted it."""
    return int(os.environ.get("SLURM_ARRAY_TASK_ID", 0)), int(os.environ.get("SLURM_RESTART_COUNT", 0))


def watch(submission: Submission, ranks: int, ended: Path) -> int:
    """Return once the ranks stall, or the file `ended` holds srun's exit status."""
    index, attempt = this_attempt()
    stalls = StallWatch(submission.beats(index, attempt), ranks)
    status = None
    while status is None:
        status = _status_within(ended, beat_seconds())
        with suppress(OSError):  # A file system that is away stalls the ranks too.
            if status != 0 and (stall := stalls.look(beat_seconds())) and stall.is_hopeless:
                if (submission.latest_beats(index) or stalls.group) > stalls.group:
                    return 1  # SLURM has lost this node, and the job goes on elsewhere.
                return STALLED if submission.note_stall(index, stall.cause) else 1
    ended.unlink()
    with suppress(FileNotFoundError):
        submission.unfinished(index).unlink()
        return AT_TIME_LIMIT
    return status


def _status_within(ended: Path, seconds: float) -> int | None:
    for _ in range(_LOOKS_A_BEAT):
        with suppress(OSError, ValueError):
            return int(ended.read_text())
        time.sleep(seconds / _LOOKS_A_BEAT)
    return None


if __name__ == "__main__":
    _, folder, ranks, ended = sys.argv
    sys.exit(watch(Submission(Path(folder)), int(ranks), Path(ended)))
