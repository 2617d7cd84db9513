"""What a recogniser says about a folder: which shapes it holds, and how to read them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ssl3d.data.readers import Shape, read_shape
from ssl3d.data.readers.checks import reading
from ssl3d.data.readers.text import read_records

OWN_FILES = "files"


class Item(NamedTuple):
    """An item is one shape of a dataset."""

    name: str
    shape: Shape
    label: int | None = None
    split: str | None = None
    """Where this is None, the seeded split decides."""
    family: str | None = None
    """The seeded split never parts a family, such as the cubes of one room."""


class SourceFile(NamedTuple):
    """A source file comes with the function that reads its items."""

    path: Path
    read: Callable[[Path], Iterable[Item]]
    label: int | None = None
    """All its items have this label, where the file's folder or name tells it."""
    companions: Sequence[Path] = ()
    """`read` also opens these files."""


@dataclass(frozen=True)
class Layout:
    name: str
    """This is the dataset's usual name."""
    title: str
    root: Path
    entries: Sequence[SourceFile]
    classes: Sequence[str] = ()
    class_parts: Sequence[Sequence[int]] = ()
    up: str = "y"
    points: int | None = None
    """This many points are stored for each cloud, where the protocol fixes that."""
    cube: float | None = None
    """Each shape is cut into cubes with this edge."""
    drop_strays: bool = False
    keep_order: bool = False
    """If true, the first points of each cloud are the published protocol's sample."""
    archives: bool = False
    """If true, a file holds too many clouds for a worker to send back at once."""
    published: Mapping[str, int] = field(default_factory=dict)
    """The splits of the whole distribution have these sizes."""
    notes: Sequence[str] = ()


def single(path: Path, name: str, label: int | None, split: str | None) -> SourceFile:
    """Return the source for a published file that holds one shape, in a format that `read_shape` knows."""
    return SourceFile(path, partial(_read_single, name=name, split=split), label)


def _read_single(path: Path, name: str, split: str | None) -> list[Item]:
    columns = "x,y,z,nx,ny,nz" if path.suffix == ".txt" else None
    return [Item(name, read_shape(path, columns, published=True), split=split)]


def find(files: Iterable[Path], pattern: str) -> Iterator[tuple[Path, dict[Path, re.Match[str]]]]:
    """Yield the files whose paths end in `pattern`, grouped by the folder in which the pattern starts."""
    ending = re.compile(f"/{pattern}$")
    found: dict[str, dict[Path, re.Match[str]]] = defaultdict(dict)
    for path in files:
        if match := ending.search(str(path)):
            found[match.string[: match.start() + 1]][path] = match
    return ((Path(root), matches) for root, matches in found.items())


def read_list(path: Path) -> list[str]:
    """Return the names in a text file."""
    with reading(path):
        return read_records(path).split()
