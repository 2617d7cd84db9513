"""Reading many files on several cores, with results in order and bounded memory."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import TypeVar

import torch

from ssl3d.core.errors import WorkFailed
from ssl3d.data.workers import most_workers

Job = TypeVar("Job")
Result = TypeVar("Result")

_BYTES_A_WORKER = 16 * 2**20
"""Less work than this does not pay for a process."""
_BYTES_AT_ONCE = 2 * 2**30
_SMALLEST_COST = 2**16
"""Sampling a tiny file takes about as long as reading this many bytes."""


def count_workers(paths: Iterable[Path]) -> int:
    """As many as the cores allow and the work repays; fewer where large files would fill memory."""
    sizes = [max(path.stat().st_size if path.exists() else 0, _SMALLEST_COST) for path in paths]
    limits = (most_workers(), len(sizes), sum(sizes) // _BYTES_A_WORKER)
    return max(1, min(*limits, _BYTES_AT_ONCE // max(sizes, default=1)))


def map_in_order(
    work: Callable[[Job], Iterable[Result]], jobs: Sequence[Job], workers: int
) -> Iterator[Result]:
    """All that `work` yields for each job in turn."""
    if workers == 1:
        for job in jobs:
            yield from work(job)
        return
    size = min(16, 1 + len(jobs) // (16 * workers))
    # Forked workers start at once, and need no guard in the caller's script.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker)
    pending: deque[Future[list[Result]]] = deque()
    try:
        _fork_workers(pool)
        for first in range(0, len(jobs), size):
            pending.append(pool.submit(_work_through, work, jobs[first : first + size]))
            if len(pending) > 2 * workers:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    except BrokenProcessPool:
        raise WorkFailed(
            "A process that read files was killed. Give it more memory, or fewer cores."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _fork_workers(pool: ProcessPoolExecutor) -> None:
    """Python loses a Ctrl-C that arrives during a fork, so it is held back until that is over."""
    if threading.current_thread() is not threading.main_thread():
        return
    held = []
    usual = signal.signal(signal.SIGINT, lambda number, frame: held.append(number))
    try:
        pool.submit(int)  # The first job forks them all.
    finally:
        signal.signal(signal.SIGINT, usual)
    if held:
        signal.raise_signal(signal.SIGINT)


def _work_through(work: Callable[[Job], Iterable[Result]], jobs: Sequence[Job]) -> list[Result]:
    return [result for job in jobs for result in work(job)]


def _start_worker() -> None:
    """Leave Ctrl-C to the parent, and end with it even if it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
