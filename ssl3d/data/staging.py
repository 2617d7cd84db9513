"""Copying a dataset's shards to a node's own disk, while training already reads them where they are.

SSL3D_SCRATCH names that disk. A user's processes on one node share one copy, and the last of them deletes it.
"""

import fcntl
import logging
import os
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from ssl3d.data.shards import Shard

log = logging.getLogger(__name__)

_KEPT_FREE = 0.1
"""The share of the disk that is left to others."""


@contextmanager
def staged(source: Path, shards: Sequence[Shard], fingerprint: str) -> Iterator[Path | None]:
    """Yield the folder in which copies of `shards` appear, each once it is whole. None means no staging."""
    if not (scratch := os.environ.get("SSL3D_SCRATCH")):
        yield None
        return
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(_shared_folder(Path(os.path.expandvars(scratch)), fingerprint))
        except OSError as error:  # The shards are still where they were, so this costs only speed.
            log.warning("Reading the shards in place, since the scratch folder cannot be used: %s", error)
            yield None
            return
        stopping = threading.Event()
        copier = threading.Thread(target=_copy, args=[source, shards, folder, stopping], daemon=True)
        copier.start()
        stack.callback(copier.join)
        stack.callback(stopping.set)
        yield folder


@contextmanager
def _shared_folder(scratch: Path, fingerprint: str) -> Iterator[Path]:
    """Yield the node's copy of a dataset, which its last user deletes.

    Every user holds a shared lock beside it. A local disk has `flock`, and a kill releases that.
    """
    root = scratch.expanduser() / f"ssl3d-shards-{os.getuid()}"
    root.mkdir(mode=0o700, exist_ok=True)
    if root.lstat().st_uid != os.getuid():
        raise PermissionError(f"{root} is another user's.")
    _delete_unused(root)
    try:
        with (root / f"{fingerprint}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            (root / fingerprint).mkdir(exist_ok=True)
            yield root / fingerprint
    finally:
        _delete_unused(root)


def _delete_unused(root: Path) -> None:
    for folder in root.glob("*/"):
        with folder.with_suffix(".lock").open("a") as lock:
            if _try_to_lock(lock):
                shutil.rmtree(folder, ignore_errors=True)


def _try_to_lock(file: IO[str]) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _copy(source: Path, shards: Sequence[Shard], folder: Path, stopping: threading.Event) -> None:
    try:
        with (folder / "copying").open("a") as turn:
            while not _try_to_lock(turn):
                if stopping.wait(1):
                    return
            for shard in shards:
                disk = shutil.disk_usage(folder)
                if stopping.is_set() or disk.free - shard.size < _KEPT_FREE * disk.total:
                    return
                if not (folder / shard.file).exists():
                    shutil.copyfile(source / shard.file, folder / "partial")
                    (folder / "partial").rename(folder / shard.file)
    except OSError as error:
        log.warning("Reading the other shards in place, since copying them failed: %s", error)
