"""One writer for a folder, on any shared file system, even when a node dies with the lock.

`flock` is missing or node-local on many parallel file systems, and a frozen node never lets go of it. This
lock needs only atomic renames. It is the folder `.writer/TOKEN`, which holds the writer's beat. The writer's
files are made there before they get their names, so a writer whose lock was taken can store nothing more.
"""

import errno
import logging
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ssl3d.core.errors import Busy, LockLost
from ssl3d.core.files import PARTIAL, fenced
from ssl3d.core.heartbeat import BEAT_SECONDS, SILENT_SECONDS, Beat, heartbeat

log = logging.getLogger(__name__)

LOCK = ".writer"
_BEAT = "writer.beat"
_COURTESY_SECONDS = 3
"""The seconds that a caller with `wait=False` still waits for a writer that is just ending."""

_tokens: set[str] = set()
"""The locks that this process holds or is taking."""


def writer_of(folder: Path) -> Beat | None:
    """Return the beat of the living process that holds the folder's lock."""
    for held in _held(folder):
        if (beat := Beat.read(held / _BEAT)) and beat.is_alive and not _is_forgotten(held, beat):
            return beat
    return None


@contextmanager
def locked(folder: Path, *, wait: bool = True) -> Iterator[Path]:
    """Lock the folder for writing, and yield the fence: the folder in which its files are drafted.

    Jobs queue for a cache or a dataset. A run's folder is one job's, so that is locked without `wait`: a
    living writer raises `Busy`, unless it is an earlier job for that run, which SLURM has lost.
    """
    folder.mkdir(parents=True, exist_ok=True)
    held = folder / LOCK / uuid.uuid4().hex[:12]
    _tokens.add(held.name)
    try:
        while not _take(held):
            for other in _held(folder):
                _outlast(other, wait)
        heartbeat.publish(held / _BEAT)
        with fenced(folder, held):
            try:
                yield held
            except Exception as error:
                if held.exists():
                    raise
                raise LockLost(folder) from error
    finally:
        heartbeat.withdraw(held / _BEAT)
        _tokens.discard(held.name)
        with suppress(OSError):  # A lock that stays is taken over like any dead writer's.
            _evict(held)
            held.parent.rmdir()


def _held(folder: Path) -> list[Path]:
    try:
        return list((folder / LOCK).iterdir())
    except FileNotFoundError:
        return []


def _take(held: Path) -> bool:
    """Try to take the lock, and return whether that succeeded.

    A rename replaces a folder only if that is empty, so of several at once exactly one succeeds.
    """
    draft = held.parent.with_name(f".{held.name}{PARTIAL}")
    try:
        (draft / held.name).mkdir(parents=True)
        heartbeat.write(draft / held.name / _BEAT)
        draft.rename(held.parent)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return True


def _outlast(held: Path, wait: bool) -> None:
    """Return once that lock is released, or taken from a writer who is dead or was replaced."""
    own, folder = heartbeat.beat(), held.parents[1]
    first = last = Beat.read(held / _BEAT)
    began = heard = time.monotonic()
    told = False
    while held in _held(folder):
        if (beat := Beat.read(held / _BEAT)) != last:
            last, heard = beat, time.monotonic()
        # Another host's clock may be wrong, so a beat that seems old is watched a little all the same.
        patience = SILENT_SECONDS if beat and beat.is_alive else 2 * BEAT_SECONDS
        replaced = not wait and beat and beat.attempt and own.attempt and beat.attempt < own.attempt
        dead = beat and (beat.has_exited or _is_forgotten(held, beat))
        if replaced or dead or time.monotonic() - heard > patience:
            _evict(held)
            return
        if beat and time.monotonic() - began > _COURTESY_SECONDS:
            who = f"process {beat.pid} on {beat.host}"
            if not wait and (beat != first or (beat.pid_space == own.pid_space and beat.is_alive)):
                raise Busy(f"Another process is working on {folder}: {who}. See `ssl3d status`.")
            if not told:
                log.info("Waiting for %s, which is writing %s.", who, folder)
            told = True
        if not beat or beat.idle < beat.limit:
            heartbeat.progress()
        time.sleep(min(1.0, 0.05 + (time.monotonic() - began) / 10))


def _is_forgotten(held: Path, beat: Beat) -> bool:
    """Tell whether this very process left the lock behind, as it does when it restarts."""
    is_own = (beat.pid, beat.pid_space) == (os.getpid(), heartbeat.beat().pid_space)
    return is_own and held.name not in _tokens


def _evict(held: Path) -> None:
    # It is deleted as well as renamed, because an NFS client reaches a renamed folder by its old name.
    gone = held.parent.with_name(f".{uuid.uuid4().hex[:12]}{PARTIAL}")
    with suppress(FileNotFoundError):
        held.rename(gone)
    for _ in range(3):  # Its writer may be adding a file just now.
        shutil.rmtree(gone, ignore_errors=True)
