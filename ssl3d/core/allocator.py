"""Settings of the memory allocator. They hold for a whole process, so only commands and jobs make them."""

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
    """Make full garbage collections rarer, since they take a third of the imports' time."""
    gc.set_threshold(*gc.get_threshold()[:2], 300)


@contextmanager
def lean_process() -> Iterator[None]:
    """Wrap a command, so that it exits without Python's teardown of the libraries, which takes a second."""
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
    """Give freed large blocks back to the system at once, or their gaps take more than sharding saves."""
    _configure({_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**20, _M_TRIM_THRESHOLD: 2**20})
    trim_memory()
    try:
        yield
    finally:
        if _is_keeping:
            keep_freed_memory()


def trim_memory() -> None:
    """Give the memory that is free at present back to the system."""
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def _configure(options: dict[int, int]) -> None:
    for option, value in options.items() if _IS_GLIBC else ():
        ctypes.CDLL(None).mallopt(option, value)
