"""From a layout's files to sampled clouds in the spool. Only the files that it lacks are read."""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ssl3d import __version__
from ssl3d.core.errors import BadInput
from ssl3d.core.settings import digest
from ssl3d.core.wording import counted
from ssl3d.data.packing.copies import signature
from ssl3d.data.packing.cubes import FEWEST_POINTS, as_cloud, cut_into_cubes
from ssl3d.data.packing.layout import Item, Layout, SourceFile
from ssl3d.data.packing.settings import PackSettings
from ssl3d.data.packing.spool import Spool, SpooledCloud
from ssl3d.data.parallel import count_workers, map_in_order
from ssl3d.data.readers.checks import Unreadable, reading
from ssl3d.data.readers.clouds import Findings
from ssl3d.data.shapes.sampling import Cloud, draw, without_strays

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 10


def file_keys(layout: Layout, seed: int) -> list[str]:
    """Return a key for each source file, which changes whenever its clouds may change."""
    shared = [__version__, layout.title, layout.up, seed, layout.cube, layout.cube and layout.points]
    keys = []
    for entry in layout.entries:
        stamps = []
        for path in (entry.path, *entry.companions):
            with suppress(OSError):  # Reading it will say what is wrong.
                status = path.stat()
                stamps.append([repr(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
        keys.append(digest(shared, stamps, getattr(entry.read, "keywords", None)) + digest(stamps))
    return keys


def read_all(
    layout: Layout, keys: list[str], settings: PackSettings, spool: Spool
) -> tuple[list[SpooledCloud], list[str]]:
    """Return the records of all clouds in their files' order, and notes on what was skipped or dropped."""
    unread = [(key, entry) for key, entry in zip(keys, layout.entries, strict=True) if key not in spool.files]
    if known := len(keys) - len(unread):
        log.info("An earlier pack has read %s already.", counted(known, "file"))
    sample = partial(_sample, layout=replace(layout, entries=()), seed=settings.seed)
    workers = 1 if layout.archives else count_workers(entry.path for _, entry in unread)
    findings, pending, done, reported = Findings(), list[SpooledCloud](), 0, time.monotonic()
    for result in map_in_order(sample, [entry for _, entry in unread], workers):
        if not isinstance(result, Findings):
            spool.add(*result)
            pending.append(result[0])
            continue
        if result.unreadable:
            findings.add(result)
        else:
            spool.finish(unread[done][0], pending, result)
        pending, done = [], done + 1
        if time.monotonic() > reported + _SECONDS_BETWEEN_REPORTS:
            log.info("Read %s of %s.", f"{done:,}", counted(len(unread), "file"))
            reported = time.monotonic()
    records = []
    for key, entry in zip(keys, layout.entries, strict=True):
        own, found = spool.files.get(key, ([], Findings()))
        findings.add(found)
        # A file's class gets another number when classes are added, so that is not kept in the spool.
        records += own if entry.label is None else [replace(record, label=entry.label) for record in own]
    findings.check(settings.skip_bad, any_usable=bool(records))
    return records, findings.notes()


def _sample(entry: SourceFile, layout: Layout, seed: int) -> Iterator[tuple[SpooledCloud, Cloud] | Findings]:
    """Yield each cloud of a file, and then the file's findings."""
    findings = Findings()
    try:
        with reading(entry.path):
            for item in entry.read(entry.path):
                _check_labels(item, layout)
                kept = without_strays(item.shape) if layout.drop_strays else item.shape
                findings.add(Findings.of(item.shape, kept))
                item, known_by = item._replace(shape=kept), None  # This frees a large scan's first copy.
                for piece in _cubes(item, layout, findings) if layout.cube else [item]:
                    cloud = draw(piece.shape, layout.up, seed, keep_order=layout.keep_order)
                    known_by = known_by or signature(kept)
                    yield SpooledCloud.of(piece, cloud, known_by), cloud
    except Unreadable as error:
        findings = Findings([str(error)])
    yield findings


def _cubes(item: Item, layout: Layout, findings: Findings) -> Iterator[Item]:
    assert layout.cube
    scan, least, used = as_cloud(item.shape, layout.cube), layout.points or FEWEST_POINTS, 0
    for place, rows in cut_into_cubes(scan.points, layout.cube, least):
        used += len(rows)
        yield item._replace(name=f"{item.name}/{place}", shape=scan.select(rows))
    if used < len(scan.points):
        which = "some" if used else "all"
        findings.remarks.append(f"{which} cubes had fewer than {least:,} points and were left out")


def _check_labels(item: Item, layout: Layout) -> None:
    if item.label is None:
        return
    if not 0 <= item.label < len(layout.classes):
        raise BadInput(f"it has the label {item.label}, and {layout.title} has {len(layout.classes)} classes")
    if layout.class_parts:
        first, last = min(own := layout.class_parts[item.label]), max(own)
        if item.shape.parts is None or not first <= item.shape.parts.min() <= item.shape.parts.max() <= last:
            raise BadInput(f"the parts of this {layout.classes[item.label]} must be {first} to {last}")
