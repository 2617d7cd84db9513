"""Why a job died without a word of its own, as its log tells. SLURM writes its verdicts there."""

import os
import re
from functools import lru_cache
from pathlib import Path

from ssl3d.grid.jobs.submissions import ENDS, STARTS, Ticket

_VERDICTS = {
    r"oom[-_]kill|Out Of Memory|[Ee]xceeded (job )?memory limit": (
        "Out of memory. Raise `memory` in the cluster file, or lower train.micro_batch_size."
    ),
    "DUE TO TIME LIMIT": "Time-out. Launch again to resume, and raise `warning` in the cluster file.",
    "DUE TO NODE FAILURE": "Its node failed. Launch again to resume.",
}
_TAIL = 32_768


def cause_of_end(ticket: Ticket, recorded: str | None) -> str | None:
    """Why an ended job's work is unfinished, given the cause that it `recorded`. None if it was stopped."""
    try:
        status = ticket.log.stat()
    except FileNotFoundError:
        return recorded
    attempt = _last_attempt(ticket.log, status.st_size)
    if ticket.batch.is_local:
        killed = "Its process was killed, perhaps for lack of memory. Lower train.micro_batch_size."
        return recorded or (None if ENDS in attempt else killed)
    for pattern, verdict in _VERDICTS.items():
        if re.search(pattern, attempt):
            return verdict
    if re.search(r"\*\*\* JOB \S+ ON \S+ CANCELLED", attempt):
        return recorded
    # The rank that ended first is the cause. What the others recorded is that they lost it.
    first = re.search(r"srun: error: (\S+): (tasks? [\d,-]+): (.*)", attempt)
    if first and not first[3].startswith("Exited"):
        return f"{first[3]}: {first[2]} on {first[1]}. Launch again to resume."
    if recorded or ENDS in attempt:
        return recorded
    lines = [
        line for line in attempt.splitlines() if line.strip() and not line.startswith(("srun:", "slurmstepd"))
    ]
    return f"The job died: {lines[-1].strip()}" if lines else "The job died before it began."


@lru_cache(64)
def _last_attempt(log: Path, size: int) -> str:
    with log.open("rb") as file:
        file.seek(max(0, size - _TAIL), os.SEEK_SET)
        return file.read().decode(errors="replace").rpartition(STARTS)[2]
