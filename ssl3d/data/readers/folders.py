"""Which files of a folder are shapes."""

import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.formats import READERS, UNSUPPORTED

_HIDDEN = (".", "__MACOSX", "~$")
_PROSE = re.compile(
    r"(read_?me|licen[cs]e|copying|notice|notes|changelog|credits|authors|citation)\.txt", re.IGNORECASE
)


def list_files(folder: Path, ignore: Iterable[Path] = ()) -> list[Path]:
    """The visible files below `folder`, in an order that is the same on every file system."""
    ignored = {path.resolve() for path in ignore}
    ignored_names = {path.name for path in ignored}

    def below(parent: Path, ancestors: frozenset[Path]) -> Iterable[Path]:
        real = parent.resolve()
        if real in ancestors:  # a link that points back up
            return
        try:
            entries = sorted(os.scandir(parent), key=lambda entry: _order(entry.name))
        except OSError as error:
            raise BadInput(f"The folder {parent} cannot be read: {error.strerror}.") from None
        for entry in entries:
            path = parent / entry.name
            if entry.name.startswith(_HIDDEN) or (entry.name in ignored_names and path.resolve() in ignored):
                continue
            yield from below(path, ancestors | {real}) if entry.is_dir() else [path]

    return list(below(folder, frozenset()))


def _order(name: str) -> tuple[str, str]:
    return plain_name(name).rsplit(".", 1)[0], name


def plain_name(name: str) -> str:
    """A file name as valid text, with accents spelt one way. macOS stores them decomposed."""
    return unicodedata.normalize("NFC", name.encode(errors="replace").decode())


def is_shape(path: Path) -> bool:
    suffix = path.suffix.lower()
    return (suffix in READERS or suffix in UNSUPPORTED) and not _PROSE.fullmatch(path.name)


def no_shapes(folder: Path) -> BadInput:
    return BadInput(f"{folder} holds no shapes. Unpack any archives; the formats are {' '.join(READERS)}.")


def find_shapes(paths: Iterable[Path | str], ignore: Iterable[Path] = ()) -> list[Path]:
    """The given files, and the shapes below the given folders, each once."""
    found, ignore = [], list(ignore)
    for path in map(Path, paths):
        if not path.exists():
            raise BadInput(f"There is no file or folder {path}.")
        shapes = list(filter(is_shape, list_files(path, ignore))) if path.is_dir() else [path]
        if not shapes:
            raise no_shapes(path)
        found += shapes
    return list(dict.fromkeys(found))
