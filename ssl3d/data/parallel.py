"""Reading many files on several cores, with results in order and bounded memory."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from itertools import chain
from multiprocessing import resource_tracker
from pathlib import Path
from typing import TypeVar

from ssl3d.core.errors import WorkFailed
from ssl3d.data.workers import most_workers

Job = TypeVar("Job")
Result = TypeVar("Result")

_MOST_WORKERS = 8
"""Each worker imports torch, which takes seconds and a quarter of a gigabyte."""
_BYTES_A_WORKER, _BYTES_AT_ONCE = 2**27, 2**30
_SMALLEST_COST = 2**16
"""Sampling a tiny file takes about as long as reading this many bytes."""
_EXPANSION = {".laz": 10, ".step": 100, ".stp": 100}


def count_workers(paths: Iterable[Path]) -> int:
    """Return as many workers as the cores allow and the work repays, or fewer if memory would fill up."""
    sizes = (path.stat().st_size * _EXPANSION.get(path.suffix.lower(), 1) for path in paths if path.exists())
    costs = [max(size, _SMALLEST_COST) for size in sizes]
    limits = (most_workers(), _MOST_WORKERS, len(costs), sum(costs) // _BYTES_A_WORKER)
    return max(1, min(*limits, _BYTES_AT_ONCE // max(costs, default=1)))


def map_in_order(
    work: Callable[[Job], Iterable[Result]], jobs: Sequence[Job], workers: int
) -> Iterator[Result]:
    """Yield all that `work` yields for each job in turn."""
    if workers == 1:
        yield from chain.from_iterable(map(work, jobs))
        return
    from joblib import Parallel, delayed

    resource_tracker.ensure_running()  # Starting it later would undo the mask below.
    # joblib would run ahead of a slow consumer without limit, so it gets the jobs in rounds.
    options = {"initializer": _start_worker, "initargs": (os.getpid(),), "idle_worker_timeout": 10}
    task, size = delayed(lambda job: list(work(job))), 128 * workers
    try:
        with Parallel(workers, "loky", return_as="generator", max_nbytes=None, **options) as pool:
            for first in range(0, len(jobs), size):
                # Workers inherit the mask, which leaves Ctrl-C to this process even while they start.
                mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
                try:
                    results = pool(map(task, jobs[first : first + size]))
                finally:
                    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                yield from chain.from_iterable(results)
    except BrokenProcessPool:
        raise WorkFailed(
            "A process that read files was killed. Give it more memory, or fewer cores."
        ) from None


def _start_worker(parent: int) -> None:
    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
