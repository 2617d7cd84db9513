"""Storage that survives a kill: nothing half-written has its final name."""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ssl3d.core.errors import BadInput, Damaged

PARTIAL = ".partial"

_fences: dict[Path, Path] = {}
"""For each folder that this process has locked, the folder in which its files are made."""


@contextmanager
def fenced(folder: Path, fence: Path) -> Iterator[None]:
    """Draft all files below `folder` in the folder `fence`, so that removing it stops this writer."""
    _fences[folder] = fence
    try:
        yield
    finally:
        del _fences[folder]


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a scratch path. The file or folder made there is flushed, then renamed to `path`."""
    fence = next((_fences[folder] for folder in path.parents if folder in _fences), None)
    if fence:
        fence.stat()
        for folder in reversed(path.parents):
            if not fence.is_relative_to(folder):  # A fence that was removed must stay so.
                folder.mkdir(exist_ok=True)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
    scratch = (fence or path.parent) / f".{uuid.uuid4().hex[:12]}{PARTIAL}"
    try:
        yield scratch
        for written in [*scratch.rglob("*"), scratch]:
            _flush(written)
        scratch.replace(path)
        _flush(path.parent)
    finally:
        _remove(scratch)


def remove_partials(folder: Path) -> None:
    """Delete what killed writers left in `folder`. The caller must hold the folder's lock."""
    for scratch in list(folder.rglob(f".*{PARTIAL}")):
        _remove(scratch)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_document(path: Path, document: Mapping[str, Any], *, version: int) -> None:
    """Store a JSON object with its format version."""
    with atomically(path) as scratch:
        scratch.write_text(json.dumps({"format": version, **document}, indent=1) + "\n")


def read_document(
    path: Path, *, version: int, remedy: str, read: Callable[[Path], bytes] = Path.read_bytes
) -> dict[str, Any]:
    """Read what `write_document` stored. `remedy` is the sentence that tells how to repair it."""
    try:
        document = json.loads(read(path))
        stored = int(document.pop("format"))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Damaged(f"{path} is damaged. {remedy}") from None
    check_version(path, stored, version)
    return document


def check_version(path: Path, stored: int, known: int) -> None:
    if stored > known:
        raise BadInput(f"{path} has format {stored}, and this ssl3d reads up to {known}. Upgrade ssl3d.")
