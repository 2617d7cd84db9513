"""The small files of a finished evaluation, kept as one, because clusters limit the number of files.

A file that lies in the folder counts before its copy in the archive.
"""

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

from ssl3d.core.errors import Damaged
from ssl3d.core.files import atomically

ARCHIVE = "details.zip"
_PACKED = re.compile(r"(record|progress)\.json|metrics\.jsonl|shapes\.safetensors|folds/\d+/\w+\.jsonl?")


def read_file(path: Path) -> bytes:
    """Return the content of a file, which may have been packed. Raise `FileNotFoundError` if it is absent."""
    try:
        return path.read_bytes()
    except FileNotFoundError:
        if _PACKED.fullmatch(path.name):
            with suppress(KeyError), _opened(path.parent) as archive:
                return archive.read(path.name)
        raise


def has_file(path: Path) -> bool:
    if path.exists():
        return True
    with suppress(FileNotFoundError, Damaged), _opened(path.parent) as archive:
        return path.name in archive.namelist()
    return False


def pack(folder: Path) -> None:
    """Move an evaluation's small files into its archive. The caller holds the folder's lock."""
    unpack(folder)
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*"))
    packed = sorted(filter(_PACKED.fullmatch, names))
    with atomically(folder / ARCHIVE) as scratch, ZipFile(scratch, "w", ZIP_DEFLATED) as archive:
        for name in packed:
            archive.writestr(name, (folder / name).read_bytes())
    for name in packed:
        (folder / name).unlink()
        if name.startswith("folds/") and not any((folder / name).parent.iterdir()):
            (folder / name).parent.rmdir()
    with suppress(OSError):  # A plugin's task may keep more there.
        (folder / "folds").rmdir()


def unpack(folder: Path) -> None:
    """Put the packed files back for a writer, which holds the lock. What is damaged will be made again."""
    with suppress(FileNotFoundError, Damaged), _opened(folder) as archive:
        for name in filter(_PACKED.fullmatch, archive.namelist()):
            if not (folder / name).exists():
                with atomically(folder / name) as scratch:
                    scratch.write_bytes(archive.read(name))


@contextmanager
def _opened(folder: Path) -> Iterator[ZipFile]:
    try:
        with ZipFile(folder / ARCHIVE) as archive:
            yield archive
    except (BadZipFile, EOFError, zlib.error):
        raise Damaged(f"{folder / ARCHIVE} is damaged. Repeat the command that made it.") from None
