"""What a job's process does with each run or evaluation, here or on a compute node."""

import logging
import time

from ssl3d.core.errors import BadInput, Busy, LockLost, Restart, Stopped, WorkFailed
from ssl3d.core.heartbeat import heartbeat
from ssl3d.core.stalls import follow_restarts
from ssl3d.core.workspace import Workspace
from ssl3d.grid.jobs.job import Job
from ssl3d.runs import Folder, Record
from ssl3d.runs.lineage import earlier_stage

log = logging.getLogger(__name__)


def start_log() -> None:
    """Send ssl3d's messages to standard error, with the time, and only once."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    ours = logging.getLogger("ssl3d")
    ours.handlers, ours.propagate = [handler], False
    ours.setLevel(logging.INFO)


def do_job(workspace: Workspace, job: Job) -> bool:
    """Do the job's work, and return whether all of it succeeded. A failure's cause is in its folder.

    This is where torch is imported, so the caller can publish its beat first.
    """
    from ssl3d.data import open_dataset
    from ssl3d.training.signals import listening

    succeeded = True
    with listening(deferred=False) as signals:
        if job.kind == "generate":
            open_dataset(workspace, job.name)
        for record in job.records:
            if signals.received:  # It came in the last step of the work before, which was worth finishing.
                raise Stopped(signals.received)
            succeeded &= _do(workspace, record)
    return succeeded


def _do(workspace: Workspace, record: Record) -> bool:
    """Pretrain or evaluate one record, waiting for any other writer, and return False if that fails."""
    from ssl3d.evaluation import evaluate
    from ssl3d.training import pretrain
    from ssl3d.training.performing import record_refusal

    folder = Folder.of(workspace, record)
    if (needed := record.run or earlier_stage(record)) and not Folder(workspace.runs / needed).result():
        log.info("%s must wait: the run %s has not finished.", record.name, needed)
        return True
    while True:
        try:
            (evaluate if record.run else pretrain)(workspace, record)
            return True
        except Busy as error:
            log.info("%s Waiting for it.", error)
            _wait_for_writer(folder)
        except LockLost as error:
            if error.folder == folder.path:
                raise
            log.info("%s Trying again.", error)  # It was only a cache's or a dataset's lock.
        except Restart:
            raise
        except Exception as error:
            follow_restarts()
            is_expected = isinstance(error, BadInput | WorkFailed)
            log.error("%s failed: %s", record.name, error, exc_info=not is_expected)
            record_refusal(folder, error)
            return False


def _wait_for_writer(folder: Folder) -> None:
    while writer := folder.writer():
        if writer.idle < writer.limit:
            heartbeat.progress()
        time.sleep(1)
