"""What becomes of freed memory. That is a process-wide choice, so one for commands and jobs."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_IS_GLIBC = platform.libc_ver()[0] == "glibc"

_is_keeping = False


def keep_freed_memory() -> None:
    """On a CPU, faulting in fresh pages for each activation can take half of a network's time."""
    global _is_keeping
    _is_keeping = True
    _configure({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1})


@contextmanager
def returning_freed_memory() -> Iterator[None]:
    """Give large blocks back to the system at once. Kept, their gaps take more than sharding saves."""
    _configure({_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**20, _M_TRIM_THRESHOLD: 2**20})
    trim_memory()
    try:
        yield
    finally:
        if _is_keeping:
            keep_freed_memory()


def trim_memory() -> None:
    """Give back the gaps that there are now."""
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def _configure(options: dict[int, int]) -> None:
    for option, value in options.items() if _IS_GLIBC else ():
        ctypes.CDLL(None).mallopt(option, value)
