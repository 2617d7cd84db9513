"""Compiling kernels and spreading them over torch's number of threads.

Kernels are serial and release the GIL. numba's own parallel layers would abort in a forked process
(OpenMP) or when two threads call at once (workqueue).
"""

import functools
import os
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numba
import torch

_DISTANCES_PER_THREAD = 500_000
"""The least work for a thread. Less would end before the thread has woken."""


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    # numba renews its cache only when the kernel's own file changes, not when a helper's does.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    function.__qualname__ += f"_{zlib.crc32(sources):x}"
    try:
        return numba.njit(function, nogil=True, cache=True)
    except RuntimeError:  # Neither the installation nor the user's cache folder is writable.
        return numba.njit(function, nogil=True)


def threads_for(distances: int) -> int:
    return max(1, min(torch.get_num_threads(), distances // _DISTANCES_PER_THREAD))


def run(work: Callable[..., None], tasks: int, threads: int, *arguments: Any) -> None:
    """Call `work(first, stop, *arguments)` on ranges that together cover `range(tasks)`."""
    if threads == 1:
        work(0, tasks, *arguments)
        return
    # Threads help themselves to small shares, so one that waits for a core holds nobody up.
    share = max(1, tasks // (4 * threads))
    starts = iter(range(0, tasks, share))

    def drain() -> None:
        for first in starts:
            work(first, min(first + share, tasks), *arguments)

    helpers = [_pool(os.getpid()).submit(drain) for _ in range(min(threads, tasks) - 1)]
    drain()
    for helper in helpers:
        if not helper.cancel():
            helper.result()


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Return this process's own pool of threads, since a fork inherits none."""
    return ThreadPoolExecutor(os.cpu_count(), "ssl3d-geometry")
