"""What each rank of a SLURM job runs."""

import logging
import os
import signal
import sys
from pathlib import Path

from ssl3d.core.allocator import collect_garbage_sparingly
from ssl3d.core.errors import LockLost, Stopped
from ssl3d.core.heartbeat import heartbeat
from ssl3d.core.restarts import restartable
from ssl3d.core.stalls import join_group
from ssl3d.core.workspace import Workspace
from ssl3d.grid.jobs.execution import do_job, start_log
from ssl3d.grid.jobs.job import Job
from ssl3d.grid.jobs.submissions import ENDS, FAILS, Submission
from ssl3d.grid.slurm.watchdog import this_attempt
from ssl3d.runs import Folder

log = logging.getLogger(__name__)


def run_rank(workspace: Workspace, submission: Submission, job: Job) -> None:
    """Do the job, and end the process at once: after DeepSpeed or gloo, an orderly exit can hang or abort."""
    # submitit's own handlers would ignore a preemption, and save on rank 0 alone.
    signal.signal(signal.SIGCONT, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # A warning waits until the work listens for it, and does nothing once that is over.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR2})
    signal.signal(signal.SIGUSR2, lambda *_: None)
    collect_garbage_sparingly()
    start_log()
    submission.use_plugins()
    index, attempt = this_attempt()
    rank, ranks = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_STEP_NUM_TASKS"])
    group = submission.beats(index, attempt)
    heartbeat.announce(attempt=f"{submission.path.name}/{group.name}")
    join_group(group, rank, ranks)

    before, status = _saved_work(workspace, job), 0
    try:
        with restartable():
            status = 0 if do_job(workspace, job) else 1
        if ranks > 1 and not status:
            _wait_for_all_ranks(workspace)
    except LockLost as error:
        log.info("%s", error)
        os._exit(1)  # The log's last word is for the attempt that has replaced this one.
    except Stopped as stop:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if rank == 0:
            log.info("Stopped by %s.", stop.signal.name)
        # SIGTERM is `scancel`, or a preemption, after which SLURM itself requeues the job.
        if rank == 0 and stop.signal == signal.SIGUSR2:
            if _saved_work(workspace, job) - before:
                submission.unfinished(index).touch()
            else:
                print(f"{FAILS}Time-out before any progress. Raise `time` in the cluster file.")
    if rank == 0:
        print(ENDS)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _wait_for_all_ranks(workspace: Workspace) -> None:
    from ssl3d.training import join_ranks

    join_ranks(workspace).highest(0)


def _saved_work(workspace: Workspace, job: Job) -> set[Path]:
    """Return the files that a next attempt builds on."""
    if job.kind == "generate":
        return set(workspace.datasets.rglob("*.tar"))
    folders = [Folder.of(workspace, record).path for record in job.records]
    return {
        path for folder in folders for name in ("*.safetensors", "result.json") for path in folder.rglob(name)
    }
