"""How many cores ssl3d takes on a machine that it may share."""

import os

_MOST_WORKERS = 16
"""The limit on workers, since more would crowd a shared login node."""


def most_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_WORKERS)
