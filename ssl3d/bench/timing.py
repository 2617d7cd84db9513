"""Timing a function by the wall clock."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch

Row = dict[str, Any]
"""One line of a table: what was timed, and the figures."""

LEAST_SECONDS = 0.3


def seconds(work: Callable[[], object], repeats: int | None = None) -> float:
    """Return the median time of `work`, up to the end of its GPU kernels. The first call is not counted."""

    def once() -> float:
        began = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - began

    once()
    times = [once()]
    while len(times) < repeats if repeats else sum(times) < LEAST_SECONDS:
        times.append(once())
    return median(times)
