"""Why a job ended with its work unfinished, as its log tells. SLURM writes its verdicts there too."""

import re
from functools import lru_cache
from pathlib import Path

from ssl3d.grid.jobs.submissions import ENDS, FAILS, STARTS

_VERDICTS = {
    r"oom[-_]kill|Out Of Memory|[Ee]xceeded (job )?memory limit": (
        "Out of memory. Raise `memory` in the cluster file, or lower train.micro_batch_size."
    ),
    "DUE TO TIME LIMIT": "Time-out. Launch again to resume, and raise `warning` in the cluster file.",
    "DUE TO NODE FAILURE": "Its node failed. Launch again to resume.",
}
# From version 25, slurmstepd writes a time in place of its name.
_SLURMS_OWN = re.compile(r"srun:|slurmstepd|\[\d{4}-\d\d-\d\dT[\d:.+-]+\] |.*\*\*\* (JOB|STEP) ")
_TAIL = 32_768


def cause_of_end(log: Path, recorded: str | None) -> str | None:
    """Return the cause, given the one that the work has `recorded`, or None if the job was stopped."""
    try:
        return _cause(log, log.stat().st_size, recorded)
    except FileNotFoundError:
        return recorded


@lru_cache(16_384)
def _cause(log: Path, size: int, recorded: str | None) -> str | None:
    with log.open("rb") as file:
        file.seek(max(0, size - _TAIL))
        attempt = file.read().decode(errors="replace").rpartition(STARTS)[2]
    if own := re.search(f"^{FAILS}(.*)", attempt, re.MULTILINE):
        return own[1]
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
    lines = [line.strip() for line in attempt.splitlines() if line.strip() and not _SLURMS_OWN.match(line)]
    return f"The job died: {lines[-1]}" if lines else "The job died before it began."
