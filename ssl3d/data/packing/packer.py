"""From a folder to a dataset: recognise it, sample every shape, split, shuffle and store."""

import logging
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median_high
from typing import Any

from ssl3d.core.errors import BadInput
from ssl3d.core.wording import counted
from ssl3d.core.workspace import Workspace
from ssl3d.data.info import DatasetInfo
from ssl3d.data.packing.account import account
from ssl3d.data.packing.layout import Item, Layout, SourceFile
from ssl3d.data.packing.recognise import recognise
from ssl3d.data.packing.settings import PackSettings
from ssl3d.data.packing.splits import assign_splits, shuffled_splits
from ssl3d.data.packing.spool import Spool, SpooledCloud
from ssl3d.data.readers.clouds import Findings
from ssl3d.data.readers.folders import list_files
from ssl3d.data.readers.parallel import count_workers, map_in_order
from ssl3d.data.readers.sampling import Cloud, draw, resized
from ssl3d.data.readers.shape import Unreadable, reading
from ssl3d.data.writing import check_name, existing_manifest, name_taken, write_dataset

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 10


@dataclass(frozen=True)
class Packed:
    info: DatasetInfo
    notes: list[str]
    """What was done, in sentences."""


def pack(
    workspace: Workspace, source: Path, name: str, settings: PackSettings, overwrite: bool = False
) -> Packed:
    """Store the folder `source` as the dataset `name`. The bytes depend on its files and `settings` alone."""
    check_name(name)
    source = source.expanduser().resolve()
    if not source.is_dir():
        raise BadInput(
            f"{source} is not a folder. Give the folder with the shapes; unpack any archive first."
        )
    layout = recognise(source, list_files(source, [workspace.root, workspace.datasets]), name, settings)
    layout = replace(layout, up=settings.up or layout.up, points=settings.points or layout.points)
    origin = {"distribution": layout.title, "up": layout.up}
    # Whether the content is the same shows only at the end. Another origin shows now.
    if (taken := existing_manifest(workspace, name, overwrite)) and taken.origin != origin and not overwrite:
        raise name_taken(name)
    log.info("Recognised %s, in %s.", layout.title, counted(len(layout.entries), "file"))

    workspace.datasets.mkdir(parents=True, exist_ok=True)
    # The file has no name, so not even a kill leaves it behind.
    with tempfile.TemporaryFile(dir=workspace.datasets) as file:
        spool = Spool(file)
        notes = [*layout.notes, *_sample_all(layout, settings, spool)]
        if not (records := spool.records):
            raise BadInput(" ".join([f"{source} gives no clouds.", *notes]))
        if unsplit := [record for record in records if not record.split]:
            assign_splits(unsplit, settings.test_fraction, settings.seed)
            if held_out := sum(record.split == "test" for record in unsplit):
                notes.append(f"Held out {held_out:,} of {len(unsplit):,} shapes for test, at random.")
        splits = shuffled_splits(records, settings.seed)
        # The median, so that one sparse file does not thin out all the others, nor a dense one pad them.
        points = layout.points or median_high(record.points for record in records)
        lacking = {field for record in records for field in record.lacking}
        stored = partial(_stored, spool=spool, points=points, lacking=lacking)
        info = write_dataset(
            workspace,
            name,
            {split: map(stored, members) for split, members in splits.items()},
            classes=layout.classes,
            class_parts=() if "parts" in lacking else layout.class_parts or _parts_seen(records, layout),
            origin=origin,
            command=["data", "pack", str(source), *settings.replace(layout=layout.name).options()],
            replace=overwrite,
        )
    return Packed(info, [*notes, *account(layout, splits, info)])


def _sample_all(layout: Layout, settings: PackSettings, spool: Spool) -> list[str]:
    """Fill `spool`, and say what was skipped or dropped."""
    findings, reported = Findings(), time.monotonic()
    sample = partial(_sample, layout=replace(layout, entries=()), seed=settings.seed)
    workers = 1 if layout.archives else count_workers(entry.path for entry in layout.entries)
    for record, cloud, found in map_in_order(sample, layout.entries, workers):
        findings.add(found)
        if record:
            spool.add(record, cloud)
        if time.monotonic() > reported + _SECONDS_BETWEEN_REPORTS:
            log.info("Read %s so far.", counted(len(spool.records), "shape"))
            reported = time.monotonic()
    findings.check(settings.skip_bad, any_usable=bool(spool.records))
    return findings.notes()


def _sample(
    entry: SourceFile, layout: Layout, seed: int
) -> Iterator[tuple[SpooledCloud | None, Cloud, Findings]]:
    try:
        with reading(entry.path):
            for item in entry.read(entry.path):
                _check_labels(item, layout)
                cloud = draw(item.shape, layout.up, seed, keep_order=layout.keep_order)
                yield SpooledCloud.of(item, cloud), cloud, Findings.of(item.shape)
    except Unreadable as error:
        yield None, {}, Findings([str(error)])


def _check_labels(item: Item, layout: Layout) -> None:
    if item.label is None:
        return
    if not 0 <= item.label < len(layout.classes):
        raise BadInput(f"it has the label {item.label}, and {layout.title} has {len(layout.classes)} classes")
    if layout.class_parts:
        first, last = min(own := layout.class_parts[item.label]), max(own)
        if item.shape.parts is None or not first <= item.shape.parts.min() <= item.shape.parts.max() <= last:
            raise BadInput(f"the parts of this {layout.classes[item.label]} must be {first} to {last}")


def _stored(record: SpooledCloud, spool: Spool, points: int, lacking: set[str]) -> dict[str, Any]:
    cloud = resized(spool.read(record), points)
    label = {} if record.label is None else {"label": record.label}
    return {"name": record.name, **label, **{field: cloud[field] for field in cloud.keys() - lacking}}


def _parts_seen(records: Sequence[SpooledCloud], layout: Layout) -> list[list[int]]:
    seen: dict[int | None, set[int]] = defaultdict(set)
    for record in records:
        seen[record.label].update(record.parts)
    return [sorted(seen[label]) for label in range(len(layout.classes))]
