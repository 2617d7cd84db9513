"""What becomes of freed memory. That is a process-wide choice, so one for commands and jobs."""

import atexit
import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_IS_GLIBC = platform.libc_ver()[0] == "glibc"

_is_keeping = False


def collect_garbage_sparingly() -> None:
    """Search the whole heap less often, which took a third of the imports' time. Young cycles go as ever."""
    gc.set_threshold(*gc.get_threshold()[:2], 300)


@contextmanager
def lean_process() -> Iterator[None]:
    """Wrap a command. It exits without taking the libraries apart object by object, which takes a second."""
    status = None

    def end() -> None:
        if isinstance(status, int):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)

    collect_garbage_sparingly()
    atexit.register(end)  # It runs after the handlers that the libraries will register.
    try:
        yield
    except SystemExit as ending:
        status = ending.code
        raise


def keep_freed_memory() -> None:
    """Make the allocator keep what is freed.

    On a CPU, faulting in fresh pages for each activation can take half of a network's time.
    """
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
