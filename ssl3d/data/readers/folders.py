"""Which files of a folder are shapes."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.arrays import companions
from ssl3d.data.readers.checks import reading
from ssl3d.data.readers.formats import READERS, UNSUPPORTED
from ssl3d.data.readers.text import read_records

_HIDDEN = (".", "__MACOSX", "~$")
_ABOUT = "poses?|(in|ex)trinsics?|calib(ration)?|transforms?|traj(ectory)?|odometry|time(stamp)?s|meta(data)?"
_PROSE = "read_?me|licen[cs]e|copying|notice|notes|changelog|credits|authors|citation"
_SIDE_FILE = re.compile(
    rf"(?i)({_PROSE})\.txt|({_ABOUT}|cameras|ground_?truth|labels|classes|instance|segment\d*|superpoint"
    r"|.*[._-](poses|trajectory|(in|ex)trinsics|timestamps))\.(txt|csv|np[yz])"
)
_SIDE_OF = re.compile(rf"(?i)(.+)[._-]({_ABOUT}|labels?|seg|normals?|colou?rs?|rgb)\.(txt|csv|np[yz])")


def list_files(folder: Path, ignore: Iterable[Path] = ()) -> list[Path]:
    """Return the visible files below `folder`, in an order that is the same on every file system."""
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
    """Return a file name as valid text, with accents spelt one way. macOS stores them decomposed."""
    return unicodedata.normalize("NFC", name.encode(errors="replace").decode())


def is_shape(path: Path) -> bool:
    suffix = path.suffix.lower()
    return (suffix in READERS or suffix in UNSUPPORTED) and not _SIDE_FILE.fullmatch(path.name)


def shapes_among(files: Sequence[Path]) -> list[Path]:
    """Return the files that are shapes, without those that describe one: poses, intrinsics, `color.npy`."""
    shapes = list(filter(is_shape, files))
    stems = {(path.parent, re.sub(r"(?i)[._-](points|xyz|coords?)$", "", path.stem)) for path in shapes}
    sides = {
        path for path in shapes if (of := _SIDE_OF.fullmatch(path.name)) and (path.parent, of[1]) in stems
    }
    sides.update(*map(companions, shapes))
    return [path for path in shapes if path not in sides and not _is_matrix(path)]


def _is_matrix(path: Path) -> bool:
    with suppress(BadInput), reading(path):
        if path.suffix.lower() in (".txt", ".csv", ".npy") and path.stat().st_size <= 1024:
            rows = read_records(path).replace(",", " ").splitlines()
            matrix = np.load(path, "r") if path.suffix.lower() == ".npy" else np.loadtxt(rows or ["0"])
            return matrix.shape in ((3, 3), (3, 4), (4, 4))
    return False


def no_shapes(folder: Path) -> BadInput:
    return BadInput(f"{folder} holds no shapes. Unpack any archives; the formats are {' '.join(READERS)}.")


def find_shapes(paths: Iterable[Path | str], ignore: Iterable[Path] = ()) -> list[Path]:
    """Return the given files, and the shapes below the given folders, each once."""
    found, ignore = [], list(ignore)
    for path in map(Path, paths):
        if not path.exists():
            raise BadInput(f"There is no file or folder {path}.")
        shapes = shapes_among(list_files(path, ignore)) if path.is_dir() else [path]
        if not shapes:
            raise no_shapes(path)
        found += shapes
    return list(dict.fromkeys(found))
