"""Handing arrays to SLURM, so that a kill at any moment leaves nothing to run twice or never.

An array is written down, submitted on hold, given its dependencies, and then released. The next
launch cancels one that was never released.
"""

import logging
import os
import re
import shutil
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError

import ssl3d
from ssl3d.core.errors import BadInput, WorkFailed
from ssl3d.core.files import atomically
from ssl3d.core.wording import counted
from ssl3d.core.workspace import Workspace
from ssl3d.grid.jobs.job import Job, run_on_slurm
from ssl3d.grid.jobs.submissions import Ticket, live_tickets
from ssl3d.grid.slurm import commands as slurm
from ssl3d.grid.slurm.arrays import PYTHON, Array, frozen_code

log = logging.getLogger(__name__)

_CAPPED = re.compile("MaxSubmit|GrpSubmit|temporarily unavailable")


def check_path(workspace: Workspace) -> None:
    if odd := re.search(r"[%:\\\x00-\x1f]", str(workspace.root)):
        raise BadInput(
            f"SLURM jobs cannot use a workspace whose path has {odd[0]!r}. Rename {workspace.root}."
        )


def is_abandoned(ticket: Ticket) -> bool:
    return bool(ticket.entry and ticket.entry.held and not ticket.batch.released.exists())


def settled_queue(workspace: Workspace) -> list[Ticket]:
    """The jobs that will do their work. The caller holds the launch lock."""
    live, deadline = live_tickets(workspace), time.monotonic() + 120
    abandoned = {ticket.entry.id for ticket in live if ticket.entry and is_abandoned(ticket)}
    slurm.cancel(sorted(abandoned))
    # Whether a completing job was cancelled or comes back shows only afterwards.
    unsettled = _completing(live)
    while (abandoned or unsettled) and time.monotonic() < deadline:
        time.sleep(1)
        live = live_tickets(workspace)
        abandoned &= {ticket.entry.id for ticket in live if ticket.entry}
        unsettled &= _completing(live)
    return live


def _completing(live: Sequence[Ticket]) -> set[str]:
    return {ticket.entry.id for ticket in live if ticket.entry and ticket.entry.state == "COMPLETING"}


def submit(workspace: Workspace, arrays: Sequence[Array], live: Sequence[Ticket]) -> list[Job]:
    """Submit the arrays, as far as the site's cap on queued jobs allows. Returns the jobs that went."""
    ids = {key: ticket.entry.id for ticket in live if ticket.entry for key in ticket.keys}
    pending, submitted = deque(arrays), list[Job]()
    if pending:
        _freeze_code(workspace)
    while pending:
        array = pending.popleft()
        if _submit_array(workspace, array, ids):
            submitted += array.jobs
        elif len(array.jobs) > 1:
            pending.extendleft(reversed(array.split((len(array.jobs) + 1) // 2)))
        else:
            break
    return submitted


def _freeze_code(workspace: Workspace) -> None:
    if not (target := frozen_code(workspace)).exists():
        with atomically(target) as scratch:
            left_out = shutil.ignore_patterns("__pycache__", "configs")
            shutil.copytree(Path(ssl3d.__file__).parent, scratch / "ssl3d", ignore=left_out)


def _submit_array(workspace: Workspace, array: Array, ids: dict[str, str]) -> bool:
    """Adds the ids of its jobs to `ids`. False if the queue has no room for it."""
    batch = array.batch(workspace)
    batch.write()
    executor = submitit.SlurmExecutor(batch.path, python=PYTHON)
    executor.update_parameters(**array.parameters(workspace, batch))
    try:
        with _outside_any_job():
            handles = executor.submit_array([partial(run_on_slurm, workspace, job) for job in array.jobs])
    except FailedJobError as error:
        if _CAPPED.search(str(error)):
            batch.remove()
            return False
        reason = " ".join(str(error).split())
        raise WorkFailed(
            f"SLURM refused the job: {reason}. Correct the cluster file, and launch again."
        ) from None

    # Each job waits for its own needs, and then looks whether they were met. `aftercorr` would pair jobs
    # by their place in two arrays, which a later launch cannot keep.
    followers = defaultdict(list)
    for job, handle in zip(array.jobs, handles, strict=True):
        followers[":".join(sorted({ids[key] for key in job.needs if key in ids}))].append(handle.job_id)
        ids.update(dict.fromkeys(job.keys, handle.job_id))
    number = handles[0].job_id.partition("_")[0]
    try:
        for needs, members in followers.items():
            if needs:
                slurm.call("scontrol", "update", f"JobId={','.join(members)}", f"Dependency=afterany:{needs}")
        slurm.call("scontrol", "release", number)
    except WorkFailed as error:
        slurm.cancel([number])  # or a corrected launch would wait for it
        raise WorkFailed(f"{error}. Check the cluster file, and launch again.") from None
    batch.released.touch()
    log.info("Submitted %s to %s, as job %s.", counted(len(handles), "task"), array.jobs[0].kind, number)
    return True


@contextmanager
def _outside_any_job() -> Iterator[None]:
    """A job submitted from an allocation would inherit that one's shape."""
    if "SLURM_JOB_ID" not in os.environ:
        yield
        return
    where = {key: value for key, value in os.environ.items() if key.startswith("SLURM_CONF")}
    with submitit.helpers.clean_env():
        os.environ.update(where)
        yield
