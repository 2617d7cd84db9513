"""From a folder to a dataset: recognise it, sample every shape, split, shuffle and store."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median_high
from typing import Any

from ssl3d.core.errors import BadInput
from ssl3d.core.fields import OPTIONAL_PER_POINT
from ssl3d.core.wording import counted
from ssl3d.core.workspace import Workspace
from ssl3d.data.info import DatasetInfo
from ssl3d.data.packing.account import account
from ssl3d.data.packing.layout import OWN_FILES, Layout
from ssl3d.data.packing.reading import file_keys, read_all
from ssl3d.data.packing.recognise import recognise
from ssl3d.data.packing.settings import PackSettings
from ssl3d.data.packing.splits import (
    Placement,
    assign_splits,
    earlier_placements,
    keep_splits,
    save_placements,
    shuffled_splits,
)
from ssl3d.data.packing.spool import Spool, SpooledCloud
from ssl3d.data.readers.columns import parse_columns
from ssl3d.data.readers.folders import list_files
from ssl3d.data.shapes.sampling import resized
from ssl3d.data.writing import check_name, existing_manifest, name_taken, write_dataset

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Packed:
    info: DatasetInfo
    notes: list[str]
    """These sentences tell the user what was done."""


def pack(
    workspace: Workspace,
    source: Path,
    name: str,
    settings: PackSettings,
    overwrite: bool = False,
    resplit: bool = False,
) -> Packed:
    """Store the folder `source` as the dataset `name`.

    The bytes depend on its files and on `settings`. Unless `resplit` is set, they also depend on the splits
    that earlier packs of that name gave.
    """
    check_name(name)
    parse_columns(settings.columns)
    source = source.expanduser().resolve()
    if not source.is_dir():
        raise BadInput(
            f"{source} is not a folder. Give the folder with the shapes; unpack any archive first."
        )
    layout = recognise(source, list_files(source, [workspace.root, workspace.datasets]), name, settings)
    layout = replace(layout, up=settings.up or layout.up, points=settings.points or layout.points)
    origin: dict[str, Any] = {"distribution": layout.title, "up": layout.up}
    if layout.cube and layout.name == OWN_FILES:
        origin["cube"] = layout.cube
    # Whether the content is the same shows only at the end. Another origin shows now.
    if (taken := existing_manifest(workspace, name, overwrite)) and taken.origin != origin and not overwrite:
        raise name_taken(name)
    log.info("Recognised %s, in %s.", layout.title, counted(len(layout.entries), "file"))

    keys = file_keys(layout, settings.seed)
    with Spool.open(workspace.cache / "packing" / name, set(keys)) as spool:
        records, notes = read_all(layout, keys, settings, spool)
        notes = [*layout.notes, *notes]
        if not records:
            remedy = ["Change --cube or --points."] if layout.cube else []
            raise BadInput(" ".join([f"{source} gives no clouds.", *notes, *remedy]))
        earlier = [] if resplit else earlier_placements(workspace, name)
        notes += _split(
            [record for record in records if not record.split], earlier, settings, "cube" in origin
        )
        splits = shuffled_splits(records, settings.seed)
        # The median, so that one sparse file does not thin out all the others, nor a dense one pad them.
        points = layout.points or median_high(record.points for record in records)
        lacking = {field for field in OPTIONAL_PER_POINT if any(field not in each.fields for each in records)}
        # Packing the same files again finds or repairs a dataset, even one that keeps less of them.
        same = taken if not overwrite else None
        if same and (more := {"normals", "intensity"} - lacking - set(same.fields)):
            notes.append(f"The files also have {' and '.join(sorted(more))}, which --replace stores.")
            lacking |= more
        if not layout.classes and "parts" not in lacking and (not same or same.classes):
            layout = replace(layout, classes=["all"])  # Parts are always those of a class.
            for record in records:
                record.label = 0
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
        save_placements(workspace, name, earlier, records)
        if layout.name != OWN_FILES:  # No files will be added to a published dataset.
            spool.clear()
    return Packed(info, [*notes, *account(layout, splits, info)])


def _split(
    records: Sequence[SpooledCloud], earlier: Sequence[Placement], settings: PackSettings, are_cubes: bool
) -> list[str]:
    """Give each of `records` a split, and return notes on how that was done."""
    keep_splits(records, earlier, are_cubes)
    new, notes = [record for record in records if not record.split], []
    assign_splits(records, settings.test_fraction, settings.seed, are_cubes)
    if kept := len(records) - len(new):
        notes.append(f"Kept {counted(kept, 'shape')} in the split of an earlier pack. --resplit draws anew.")
    if held_out := sum(record.split == "test" for record in new):
        how = "whole scans at random, or the end of a class's only scan" if are_cubes else "at random"
        notes.append(f"Held out {held_out:,} of {len(new):,} {'new ' * bool(kept)}shapes for test, {how}.")
    elif (
        records and settings.test_fraction and all(record.split != "test" for record in records) and not kept
    ):
        notes.append("Held out nothing for test, since each class is one shape or scan, with its copies.")
    return notes


def _stored(record: SpooledCloud, spool: Spool, points: int, lacking: set[str]) -> dict[str, Any]:
    cloud = resized(spool.read(record), points)
    label = {} if record.label is None else {"label": record.label}
    return {"name": record.name, **label, **{field: cloud[field] for field in cloud.keys() - lacking}}


def _parts_seen(records: Sequence[SpooledCloud], layout: Layout) -> list[list[int]]:
    seen: dict[int | None, set[int]] = defaultdict(set)
    for record in records:
        seen[record.label].update(record.parts)
    return [sorted(seen[label]) for label in range(len(layout.classes))]
