"""The device time that a run or evaluation has taken: wall time x ranks, over all of its attempts."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ssl3d.core.errors import BadInput, Damaged
from ssl3d.core.files import read_document, write_document
from ssl3d.core.heartbeat import beat_seconds
from ssl3d.runs.folder import Folder

FORMAT = 1
UNKNOWN = "unknown"
Seconds = dict[str, float]
"""Seconds for each kind of hardware. Those of different kinds are never added up."""


@contextmanager
def metered(folder: Folder, hardware: str, ranks: int) -> Iterator[Callable[[], Seconds]]:
    """Wrap an attempt, under the lock. It yields a function that gives the `device_seconds` for the result.

    Until then a thread keeps them in a file, so that an attempt which is killed counts too.
    """
    earlier, began, ended = device_seconds(folder, {}), time.monotonic(), threading.Event()

    def so_far() -> Seconds:
        return earlier | {hardware: earlier.get(hardware, 0) + (time.monotonic() - began) * ranks}

    def store() -> None:
        with suppress(OSError):  # The work itself reports a full disk or a lost lock.
            write_document(_file(folder), {"device_seconds": so_far()}, version=FORMAT)

    def keep_storing() -> None:
        while not ended.wait(2 * beat_seconds()):
            store()

    thread = threading.Thread(target=keep_storing, name="ssl3d-meter", daemon=True)
    thread.start()
    try:
        yield so_far
    finally:
        ended.set()
        thread.join()
        if folder.result():
            _file(folder).unlink(missing_ok=True)
        else:
            store()


def device_seconds(folder: Folder, result: Mapping[str, Any]) -> Seconds:
    """Return the time that the folder's work has taken. Its `result` is empty while it is unfinished."""
    if result:  # 0.1.0 counted only the time that led to the result.
        hardware = str(result.get("environment", {}).get("hardware", UNKNOWN))
        return result.get("device_seconds") or {hardware: result.get("seconds", 0)}
    with suppress(OSError, Damaged, BadInput, KeyError):
        return read_document(_file(folder), version=FORMAT, remedy="")["device_seconds"]
    with suppress(OSError, Damaged, BadInput, KeyError):
        return {UNKNOWN: (folder.read("progress") or {})["metrics"]["seconds"]}
    return {}


def device_hours(folder: Folder, result: Mapping[str, Any]) -> Counter[str]:
    """Return the same as hours, which can be added with `+`."""
    return Counter({hardware: x / 3600 for hardware, x in device_seconds(folder, result).items()})


def _file(folder: Folder) -> Path:
    return folder.path / "seconds.json"
