"""A job, and what it does once it runs, here or on a compute node. torch is imported only then."""

import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NoReturn

from ssl3d.core.errors import BadInput, Stopped, WorkFailed
from ssl3d.core.workspace import Workspace
from ssl3d.grid.jobs.submissions import ENDS
from ssl3d.grid.slurm import commands as slurm
from ssl3d.runs import Folder, Record

if TYPE_CHECKING:
    from ssl3d.training.signals import Listener

log = logging.getLogger(__name__)
Kind = Literal["generate", "pretrain", "evaluate"]


def dataset_key(name: str) -> str:
    return f"dataset:{name}"


@dataclass(frozen=True)
class Job:
    kind: Kind
    name: str
    """Of its dataset, or of its run."""
    run: Record | None = None
    records: Sequence[Record] = ()
    """The run, its evaluations or both, in the order of work."""
    needs: Sequence[str] = ()
    """The keys of work that must end first."""

    @property
    def keys(self) -> list[str]:
        """Names for its pieces of work, by which later launches know that they are taken."""
        return [record.id for record in self.records] or [dataset_key(self.name)]


def start_log() -> None:
    """Send ssl3d's messages to standard error, with the time, and only once."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    ours = logging.getLogger("ssl3d")
    ours.handlers, ours.propagate = [handler], False
    ours.setLevel(logging.INFO)


def attempt(workspace: Workspace, record: Record, signals: "Listener") -> bool:
    """Do one run or evaluation. Returns False if it failed, and then its folder holds the cause."""
    from ssl3d.evaluation import evaluate
    from ssl3d.training import pretrain

    if signals.received:  # in the last step of the work before, which was worth finishing
        raise Stopped(signals.received)
    if record.run and not Folder(workspace.runs / record.run).result():
        log.info("%s must wait: its run has not finished.", record.name)
        return True
    try:
        (evaluate if record.run else pretrain)(workspace, record)
    except Exception as error:
        log.error("%s failed: %s", record.name, error, exc_info=not isinstance(error, BadInput | WorkFailed))
        _fail(Folder.of(workspace, record), str(error))  # if it was refused before it began
        return False
    return True


def _fail(folder: Folder, cause: str) -> None:
    if folder.state() in ("planned", "stopped"):
        with suppress(OSError):
            folder.write("failure", {"cause": " ".join(cause.split())})


def run_on_slurm(workspace: Workspace, job: Job) -> None:
    """Every rank's work. submitit's own handlers would ignore a preemption, and save on rank 0 alone."""
    for number in (signal.SIGCONT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    from ssl3d.data import open_dataset
    from ssl3d.training import join_ranks
    from ssl3d.training.signals import listening

    start_log()
    for number in (signal.SIGUSR2, signal.SIGTERM):  # a second signal must not cut the requeueing short
        signal.signal(number, signal.SIG_IGN)
    before = _saved_work(workspace, job)
    try:
        with listening(deferred=False) as signals:
            if job.kind == "generate":
                open_dataset(workspace, job.name)
            failures = sum(not attempt(workspace, record, signals) for record in job.records)
    except Stopped as stop:
        if os.environ["SLURM_PROCID"] == "0":
            log.info("Stopped by %s.", stop.signal.name)
            _go_on_later(workspace, job, stop, progressed=bool(_saved_work(workspace, job) - before))
        _exit(0)  # any other status would have srun kill rank 0 before it has requeued the job
    if job.kind == "pretrain" and not failures:
        join_ranks(workspace).leave()
    _exit(min(1, failures))


def _saved_work(workspace: Workspace, job: Job) -> set[Path]:
    """Files that a next attempt builds on."""
    if job.kind == "generate":
        return set(workspace.datasets.rglob("*.tar"))
    folders = [Folder.of(workspace, record).path for record in job.records]
    return {
        path for folder in folders for name in ("*.safetensors", "result.json") for path in folder.rglob(name)
    }


def _go_on_later(workspace: Workspace, job: Job, stop: Stopped, progressed: bool) -> None:
    """SIGTERM is `scancel`, or a preemption, after which SLURM itself requeues the job."""
    if stop.signal != signal.SIGUSR2:
        return
    if progressed:
        slurm.requeue_this_job()
        return
    cause = "Time-out before any progress. Raise `time` in the cluster file."
    log.error(cause)
    for record in job.records:
        _fail(Folder.of(workspace, record), cause)


def _exit(status: int) -> NoReturn:
    """At once: after DeepSpeed or gloo, an orderly exit can hang or abort."""
    if os.environ["SLURM_PROCID"] == "0":
        print(ENDS, file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
