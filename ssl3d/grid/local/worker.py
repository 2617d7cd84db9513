"""The local launcher's worker process. It reads requests from its input, and answers each with one byte.

It saves and stops when that input closes, which also happens if the launcher is killed.
"""

import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue

from ssl3d.core.allocator import collect_garbage_sparingly
from ssl3d.core.errors import LockLost, Restart, Stopped
from ssl3d.core.stalls import join_group, leave_group
from ssl3d.core.workspace import Workspace
from ssl3d.grid.jobs.execution import do_job, start_log
from ssl3d.grid.jobs.job import Job
from ssl3d.grid.jobs.submissions import ENDS, Submission

DONE, FAILED, STOPPED, RESTART = b"d", b"f", b"s", b"r"


@dataclass(frozen=True)
class JobRequest:
    workspace: Workspace
    submission: Submission
    index: int
    job: Job
    beats: Path
    rank: int = 0
    ranks: int = 1


def main() -> None:
    requests, answers = SimpleQueue[JobRequest](), os.dup(1)
    threading.Thread(target=_read_requests, args=[requests], daemon=True).start()
    collect_garbage_sparingly()
    start_log()
    answer = DONE
    while answer in (DONE, FAILED):
        answer = _carry_out(requests.get())
        with suppress(BrokenPipeError):
            os.write(answers, answer)
    os._exit(0)


def _read_requests(requests: SimpleQueue[JobRequest]) -> None:
    with suppress(EOFError), open(0, "rb", closefd=False) as pipe:
        while True:
            requests.put(pickle.load(pipe))
    os.kill(os.getpid(), signal.SIGTERM)


def _carry_out(request: JobRequest) -> bytes:
    with request.submission.log(request.index).open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    join_group(request.beats, request.rank, request.ranks)
    request.submission.use_plugins()
    try:
        answer = DONE if do_job(request.workspace, request.job) else FAILED
    except Restart:
        answer = RESTART
    except (Stopped, LockLost) as reason:
        print(reason)
        answer = STOPPED
    leave_group()
    print(ENDS, flush=True)
    sys.stderr.flush()
    return answer


if __name__ == "__main__":
    main()
