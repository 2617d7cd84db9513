"""SLURM's own commands, shielded from the user's shell defaults. None of this needs accounting."""

import getpass
import math
import os
import re
import subprocess
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from ssl3d.core.errors import WorkFailed

_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"}
_ENDED |= {"PREEMPTED", "REVOKED", "TIMEOUT"}
# The reasons for a wait that will never end.
_HOPELESS = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|PerJob|QOSMin|BadConstraints|InvalidQOS|NotAllowed|not.permitted"
    r"|requeued.held|JobHoldMaxRequeue"
)
_INHERITED = re.compile(
    r"(SLURMD?|SRUN|SBATCH|SALLOC|SQUEUE|SINFO|SCANCEL|SCONTROL|SUBMITIT|TORCHELASTIC)_.*"
)
_RANKS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_WAY_TO_SLURM = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


def clean_environment() -> dict[str, str]:
    """Return the environment without SLURM's shell defaults and without the shape of a surrounding job.

    The defaults would beat a script's options and hide jobs from `squeue`.
    """
    return {
        key: value
        for key, value in os.environ.items()
        if key in _WAY_TO_SLURM or not (_INHERITED.fullmatch(key) or key in _RANKS)
    }


def call(*words: str, patience: float = 120, script: str = "") -> str:
    try:
        ended = subprocess.run(
            words, input=script, capture_output=True, text=True, timeout=patience, env=clean_environment()
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise WorkFailed(f"SLURM's {words[0]} did not answer: {error}") from None
    if ended.returncode:
        raise WorkFailed(f"SLURM's {words[0]} failed: {' '.join(ended.stderr.split())}")
    return ended.stdout


def _rows(*words: str, columns: int) -> list[list[str]]:
    # With several clusters, a line that names each comes first.
    return [line.split("|", columns - 1) for line in call(*words).splitlines() if "|" in line]


def answers() -> bool:
    """Tell whether a SLURM controller answers. Its commands may be installed without one."""
    try:
        return "UP" in call("scontrol", "ping", patience=20)
    except WorkFailed:
        return False


class Queued(NamedTuple):
    name: str
    place: int
    """Its index in its array."""
    id: str
    state: str
    reason: str
    held: bool
    seconds: float
    """How long its present attempt has run."""

    @property
    def is_hopeless(self) -> bool:
        return self.state == "PENDING" and bool(_HOPELESS.search(self.reason))


def queue(names: Iterable[str]) -> list[Queued]:
    """Return anybody's jobs of those names that have not ended, one for each element of an array."""
    options = "--noheader", "--all", "--array", "--states=all", "--format=%j|%K|%i|%T|%Q|%M|%r"
    rows = _rows("squeue", *options, f"--name={','.join(names)}", columns=7)
    return [
        Queued(name, int(index) if index.isdigit() else 0, id, state, reason, priority == "0", _seconds(used))
        for name, index, id, state, priority, used, reason in rows
        if state not in _ENDED
    ]


def running_jobs() -> set[str]:
    """Return the value of SLURM_JOB_ID in each job that runs."""
    return set(call("squeue", "--noheader", "--all", "--states=RUNNING,SUSPENDED", "--format=%A").split())


def accepts(script: str) -> bool:
    with suppress(WorkFailed):
        call("sbatch", "--test-only", script=script)
        return True
    return False


def qos_that_need_a_gpu() -> set[str]:
    with suppress(WorkFailed):
        rows = _rows("sacctmgr", "--noheader", "--parsable2", "show", "qos", "format=name,mintres", columns=2)
        return {name for name, least in rows if "gpu" in least}
    return set()


def default_account() -> str | None:
    with suppress(WorkFailed):  # The site may have no accounting.
        words = "sacctmgr", "--noheader", "--parsable2", "show", "user", getpass.getuser()
        return next(iter(call(*words, "format=defaultaccount", patience=20).split()), None)
    return None


def cancel(ids: list[str]) -> None:
    if ids:
        call("scancel", "--quiet", *ids)


def largest_array() -> int:
    limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", call("scontrol", "show", "config"))
    return max(1, min(map(int, limits)))


class Partition(NamedTuple):
    """A partition, with what one kind of its nodes has."""

    name: str
    default: bool
    up: bool
    gpus: int
    cpus: int
    gigabytes: float
    minutes: float
    listed: bool = True
    """Whether `sinfo` shows it to this user unasked."""
    rules: Mapping[str, str] = {}
    """Its settings as `scontrol` shows them, such as AllowAccounts."""

    def admits(self, account: str | None, qos: str | None) -> bool | None:
        """Tell whether it takes such jobs, or None where that depends on an unknown account or QOS."""
        if "YES" in (self.rules.get("RootOnly"), self.rules.get("ReqResv")):
            return False
        verdicts: list[bool | None] = []
        for kind, own in (("Accounts", account), ("Qos", qos)):
            allowed, denied = self.rules.get(f"Allow{kind}", "ALL"), self.rules.get(f"Deny{kind}", "")
            if allowed != "ALL":
                verdicts.append(own.lower() in allowed.lower().split(",") if own else None)
            elif own:
                verdicts.append(own.lower() not in denied.lower().split(","))
        return False if False in verdicts else None if None in verdicts else True


def partitions() -> list[Partition]:
    listed = set(call("sinfo", "--noheader", "--format=%R").split())
    lines = call("scontrol", "--all", "--oneliner", "show", "partition").splitlines()
    rules = {each.get("PartitionName"): each for each in (dict(re.findall(r"(\w+)=(\S*)", x)) for x in lines)}
    found = []
    for row in _rows("sinfo", "--noheader", "--exact", "--all", "--format=%P|%a|%G|%c|%m|%l", columns=6):
        marked, state, resources, cpus, megabytes, limit = row
        name = marked.rstrip("*")
        gpus = sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^:,(]+:)?(\d+)", resources)))
        longest = _seconds(limit) / 60
        sizes = gpus, int(cpus.rstrip("+")), int(megabytes.rstrip("+")) / 1024, longest
        found.append(
            Partition(name, name != marked, state == "up", *sizes, name in listed, rules.get(name, {}))
        )
    return found


def minutes_in(time: str) -> int:
    """Read SLURM's notation: `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`."""
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", time):
        raise ValueError("write minutes, H:MM:SS or D-HH:MM:SS")
    return math.ceil(_seconds(time) / 60)


def _seconds(time: str) -> float:
    if not time[0].isdigit():  # Such as "infinite".
        return math.inf
    days, _, clock = time.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return 86_400 * int(days or 0) + sum(a * b for a, b in zip(parts, units, strict=False))
