"""SLURM's own commands. None of this needs accounting."""

import math
import os
import re
import subprocess
from collections.abc import Iterable
from typing import NamedTuple

from ssl3d.core.errors import WorkFailed

_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"}
_ENDED |= {"PREEMPTED", "REVOKED", "TIMEOUT"}


def call(*words: str, patience: float = 120) -> str:
    try:
        ended = subprocess.run(words, capture_output=True, text=True, timeout=patience, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise WorkFailed(f"SLURM's {words[0]} did not answer: {error}") from None
    if ended.returncode:
        raise WorkFailed(f"SLURM's {words[0]} failed: {' '.join(ended.stderr.split())}")
    return ended.stdout


def answers() -> bool:
    """Whether there is a cluster. Its commands alone prove nothing."""
    try:
        return "UP" in call("scontrol", "ping", patience=20)
    except WorkFailed:
        return False


class Queued(NamedTuple):
    name: str
    place: int
    """In its array."""
    id: str
    state: str
    reason: str
    held: bool


def queue(names: Iterable[str]) -> list[Queued]:
    """Whoever's jobs of those names that have not ended, one for each element of an array."""
    options = "--noheader", "--all", "--array", "--states=all", "--format=%j|%K|%i|%T|%Q|%r"
    rows = (line.split("|", 5) for line in call("squeue", *options, f"--name={','.join(names)}").splitlines())
    return [
        Queued(name, int(index) if index.isdigit() else 0, id, state, reason, priority == "0")
        for name, index, id, state, priority, reason in rows
        if state not in _ENDED
    ]


def cancel(ids: list[str]) -> None:
    if ids:
        call("scancel", "--quiet", *ids)


def requeue_this_job() -> None:
    # The last element of an array has the array's own number, by which all of them would be requeued.
    array = os.environ.get("SLURM_ARRAY_JOB_ID")
    id = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}" if array else os.environ["SLURM_JOB_ID"]
    # Requeueing would also revive a job that was cancelled while it saved.
    if call("squeue", "--noheader", "--states=all", f"--jobs={id}", "--format=%T").strip() == "RUNNING":
        call("scontrol", "requeue", id)


def largest_array() -> int:
    limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", call("scontrol", "show", "config"))
    return max(1, min(map(int, limits)))


class Partition(NamedTuple):
    """With what one of its nodes has."""

    name: str
    default: bool
    up: bool
    gpus: int
    cpus: int
    gigabytes: float
    minutes: float


def partitions(*, hidden: bool = False) -> list[Partition]:
    found = []
    options = ["--noheader", "--exact", "--format=%P|%a|%G|%c|%m|%l", *["--all"] * hidden]
    for line in call("sinfo", *options).splitlines():
        name, state, resources, cpus, megabytes, limit = line.split("|")
        gpus = sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^:,(]+:)?(\d+)", resources)))
        longest = minutes_in(limit) if limit[0].isdigit() else math.inf
        sizes = gpus, int(cpus.rstrip("+")), int(megabytes.rstrip("+")) / 1024, longest
        found.append(Partition(name.rstrip("*"), name.endswith("*"), state == "up", *sizes))
    return found


def minutes_in(time: str) -> int:
    """SLURM's notation: `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`."""
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", time):
        raise ValueError("write minutes, H:MM:SS or D-HH:MM:SS")
    days, _, clock = time.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    seconds = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return 1440 * int(days or 0) + math.ceil(sum(a * b for a, b in zip(parts, seconds, strict=False)) / 60)
