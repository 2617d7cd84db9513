"""The process that a batch script runs beside srun. Its exit status tells the script whether to requeue.

It stands outside the job's step, so it goes on when every rank is frozen. It imports no torch.
"""

import os
import shutil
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


def watch(submission: Submission, ranks: int, running: Path) -> int:
    """Return once the ranks stall, or the script has deleted the file `running` because srun has ended.

    Deleting needs neither space, whose lack may have ended the ranks, nor a way through a container.
    """
    index, attempt = this_attempt()
    stalls = StallWatch(submission.beats(index, attempt), ranks)
    ended, stall = False, None
    while not (ended or (stall and stall.is_hopeless)):
        with suppress(OSError):  # A file system that is away stalls the ranks too.
            ended = _is_gone_within(running, beat_seconds())
            stall = (stalls.crash() if ended else None) or stalls.look(beat_seconds())

    if stall and stall.is_hopeless:
        # Where a later attempt has begun, SLURM has lost this node.
        is_latest = (submission.latest_beats(index) or stalls.group) <= stalls.group
        return STALLED if is_latest and submission.note_stall(index, stall.cause, stalls.seconds) else 1
    shutil.rmtree(stalls.group, ignore_errors=True)
    with suppress(FileNotFoundError):
        submission.unfinished(index).unlink()
        return AT_TIME_LIMIT
    return 0


def _is_gone_within(file: Path, seconds: float) -> bool:
    for _ in range(_LOOKS_A_BEAT):
        time.sleep(seconds / _LOOKS_A_BEAT)
        if not file.exists():
            return True
    return False


if __name__ == "__main__":
    sys.exit(watch(Submission(Path(sys.argv[1])), int(sys.argv[2]), Path(sys.argv[3])))
