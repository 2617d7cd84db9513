"""ScanNet (Dai et al., 2017), cut into cubes of furniture as in Ilas's thesis."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.core.wording import counted
from ssl3d.data.packing.layout import Item, Layout, SourceFile, find, read_list
from ssl3d.data.readers import read_shape

EDGE, POINTS = 2.0, 4096
_STRUCTURE = {"wall": 1, "floor": 2, "blinds": 13, "ceiling": 22}  # NYU40 ids


def cubes(files: Sequence[Path], edge: float, points: int) -> Iterator[Layout]:
    """Recognise ScanNet, for cubes with an edge of `edge` metres that hold at least `points` points."""
    scans: set[str] = set()
    labelled: dict[str, Path] = {}
    for folder, matches in find(files, r"(scene\d{4}_\d\d)_vh_clean_2(\.labels)?\.ply"):
        scans |= {match[1] for match in matches.values()}
        labelled |= {match[1]: folder for match in matches.values() if match[2]}
    if not labelled:
        return
    splits = {
        scan: match[1]
        for _, matches in find(files, r"scannetv2_(train|val)\.txt")
        for listing, match in matches.items()
        for scan in read_list(listing)
    }
    entries = [
        SourceFile(
            folder / f"{scan}_vh_clean_2.ply",
            partial(_read_furniture, scan=scan, split=splits.get(scan)),
            companions=[folder / f"{scan}_vh_clean_2.labels.ply"],
        )
        for scan, folder in sorted(labelled.items())
    ]
    notes = [
        f"Cut {counted(len(entries), 'scan')} without {', '.join(_STRUCTURE)} into {edge:g} m cubes, "
        f"and kept those with at least {points:,} points. --cube and --points change that."
    ]
    if unlabelled := len(scans) - len(labelled):
        notes.append(f"Left out {counted(unlabelled, 'scan')} without a labels file.")
    root = Path(os.path.commonpath([folder.parent.parent for folder in labelled.values()]))
    yield Layout("scannet", "ScanNet", root, entries, up="z", points=points, cube=edge, notes=notes)


def _read_furniture(path: Path, scan: str, split: str | None) -> list[Item]:
    # The colours of the labels file are a palette, so only its labels are used.
    room = read_shape(path, published=True)
    labels = read_shape(path.with_suffix(".labels.ply"), published=True).parts
    if labels is None or len(labels) != len(room.points):
        raise BadInput("its labels file does not have a label for each of its vertices")
    furniture = room.select(~np.isin(labels, list(_STRUCTURE.values())))
    # scene0000_00 and scene0000_01 are scans of one room.
    return [Item(scan, furniture, split=split, family=scan.partition("_")[0])]
