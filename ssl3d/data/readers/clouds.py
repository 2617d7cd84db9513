"""Many files as clouds, with one account of all that was wrong with them."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from ssl3d.core.errors import BadInput
from ssl3d.core.wording import counted
from ssl3d.data.parallel import count_workers, map_in_order
from ssl3d.data.readers.checks import Unreadable, reading
from ssl3d.data.readers.columns import parse_columns
from ssl3d.data.readers.folders import find_shapes, plain_name
from ssl3d.data.readers.formats import read_shape
from ssl3d.data.shapes.sampling import Cloud, check_up, sample_clean, without_strays
from ssl3d.data.shapes.shape import Shape

log = logging.getLogger(__name__)


@dataclass
class Findings:
    """Findings say which files were unreadable and what was left out. A worker sends them with its cloud."""

    unreadable: list[str] = field(default_factory=list)
    dropped: int = 0
    strays: int = 0
    remarks: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, shape: Shape, kept: Shape) -> "Findings":
        return cls([], shape.dropped, len(shape.points) - len(kept.points), list(shape.notes))

    def add(self, other: "Findings") -> None:
        self.unreadable += map(plain_name, other.unreadable)
        self.dropped += other.dropped
        self.strays += other.strays
        self.remarks += other.remarks

    def check(self, skip_bad: bool, any_usable: bool) -> None:
        """Refuse all unreadable files together, unless the user chose to go on without them."""
        if self.unreadable and not (skip_bad and any_usable):
            listing = "".join(f"\n  {problem}" for problem in self.unreadable)
            remedy = "\nRepair or remove them, or leave them out with --skip-bad." if any_usable else ""
            raise BadInput(f"{counted(len(self.unreadable), 'file')} cannot be used:{listing}{remedy}")

    def notes(self) -> list[str]:
        notes = [f"Skipped {problem}." for problem in self.unreadable]
        if self.dropped:
            notes.append(
                f"Dropped {counted(self.dropped, 'point')} without a return: NaN, missing or (0, 0, 0)."
            )
        if self.strays:
            notes.append(f"Dropped {counted(self.strays, 'stray point')} far from the rest.")
        return notes + [
            f"In {counted(count, 'file')}, {remark}." for remark, count in Counter(self.remarks).items()
        ]


def load_clouds(
    paths: Iterable[Path | str],
    points: int,
    up: str = "y",
    seed: int = 0,
    *,
    columns: str | None = None,
    skip_bad: bool = False,
    ignore: Iterable[Path] = (),
    as_is: int | None = None,
    note_strays: bool = True,
) -> Iterator[tuple[str, Cloud]]:
    """Yield the path and the cloud of each file in or below `paths`, except those in or below `ignore`.

    A cloud is the first `points` of what `data pack` stores for its file, whatever that file's name or
    neighbours. After an unreadable file nothing more is yielded, and one error lists all such files.
    """
    check_up(up)
    parse_columns(columns)
    files = find_shapes(paths, ignore)
    findings, any_usable = Findings(), False
    load = partial(_load, points=points, up=up, seed=seed, columns=columns, as_is=as_is)
    for path, cloud, found in map_in_order(load, files, count_workers(files)):
        findings.add(found)
        any_usable |= bool(cloud)
        if cloud and (skip_bad or not findings.unreadable):
            yield plain_name(str(path)), cloud
    findings.check(skip_bad, any_usable)
    for note in (findings if note_strays else replace(findings, strays=0)).notes():
        log.warning("%s", note)


def _load(
    path: Path, points: int, up: str, seed: int, columns: str | None, as_is: int | None
) -> list[tuple[Path, Cloud, Findings]]:
    try:
        with reading(path):
            kept = without_strays(shape := read_shape(path, columns))
            cloud = sample_clean(kept, points, up, seed, as_is)
            return [(path, cloud, Findings.of(shape, kept))]
    except Unreadable as error:
        return [(path, {}, Findings([str(error)]))]
