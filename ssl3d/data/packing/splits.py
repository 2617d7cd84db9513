"""The split of shapes that come without one, and the order in which a split is stored."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ssl3d.core.errors import Damaged
from ssl3d.core.files import read_document, write_document
from ssl3d.core.settings import derive_seed
from ssl3d.core.workspace import Workspace
from ssl3d.data.dataset import Dataset
from ssl3d.data.packing.copies import find_copies, nearest_copies
from ssl3d.data.packing.spool import SpooledCloud, frame_key

log = logging.getLogger(__name__)

FORMAT = 1
_USUAL_ORDER = {"train": 0, "val": 1, "test": 2}


class Placement(NamedTuple):
    """A placement records the split in which a pack put a shape."""

    name: str
    split: str
    frame: str
    signature: list[float]
    """This is empty where only the stored cloud is known."""


def _placements_file(workspace: Workspace, name: str) -> Path:
    """Return a path outside the dataset, since models that were trained on a shape outlive its pack."""
    return workspace.datasets / ".splits" / f"{name}.json"


def earlier_placements(workspace: Workspace, name: str) -> list[Placement]:
    """Return where earlier packs of `name` put each shape, the latest last."""
    path, placements = _placements_file(workspace, name), []
    if path.exists():
        rows = read_document(path, version=FORMAT, remedy="Delete it, or add --resplit.")["shapes"]
        placements = [Placement(*row) for row in rows]
    known = {placement[:3] for placement in placements}
    try:
        return placements + [each for each in _stored_placements(workspace, name) if each[:3] not in known]
    except Damaged:
        if not placements:
            log.warning("The earlier split of '%s' cannot be read, so it is drawn again from the seed.", name)
        return placements


def _stored_placements(workspace: Workspace, name: str) -> Iterator[Placement]:
    if not (workspace.datasets / name).is_dir():
        return
    dataset = Dataset(workspace, name)
    for split in dataset.info.splits:
        frames = dataset.read(split, ["centre", "scale"])
        keys = map(frame_key, frames["centre"].numpy(), frames["scale"].numpy())
        yield from (
            Placement(each, split, key, []) for each, key in zip(dataset.names(split), keys, strict=True)
        )


def save_placements(
    workspace: Workspace, name: str, earlier: Sequence[Placement], records: Sequence[SpooledCloud]
) -> None:
    latest = [Placement(each.name, str(each.split), each.frame, each.signature) for each in records]
    repeated = {(each.name, each.frame) for each in latest}
    gone = [each for each in earlier if (each.name, each.frame) not in repeated]
    write_document(_placements_file(workspace, name), {"shapes": gone + latest}, version=FORMAT)


def keep_splits(records: Sequence[SpooledCloud], earlier: Sequence[Placement], are_cubes: bool) -> None:
    """Give each shape its earlier split. It is known by its geometry, or else, once edited, by its name."""
    by_both = {(each.name, each.frame): each.split for each in earlier}
    by_frame = {each.frame: each.split for each in earlier}
    by_name = {each.name: each.split for each in earlier}
    for record in records:
        record.split = by_both.get((record.name, record.frame)) or by_frame.get(record.frame)
    by_copy = defaultdict(list)
    for each in earlier:
        by_copy[tuple(each.signature)].append(each.split)
    signed = list(filter(None, by_copy))
    shapes = [shape for shape in _by_shape(records, are_cubes) if not all(each.split for each in shape)]
    for shape, nearest in zip(shapes, nearest_copies([x[0].signature for x in shapes], signed), strict=True):
        sides = by_copy[signed[nearest]] if nearest is not None else []
        if are_cubes and {"train", "test"} <= set(sides):
            _split_scan(shape, sides.count("test") / len(sides))
        for record in shape:
            record.split = record.split or min(set(sides), key=_place, default=by_name.get(record.name))


def _by_shape(records: Sequence[SpooledCloud], are_cubes: bool) -> list[list[SpooledCloud]]:
    """Return the cubes of each scan together, and any other record alone."""
    shapes = groupby(records, lambda record: record.name.rpartition("/")[0] if are_cubes else id(record))
    return [list(shape) for _, shape in shapes]


def _split_scan(cubes: Sequence[SpooledCloud], test_fraction: float) -> None:
    """Hold out the cubes at the scan's end along x, since neighbours share roofs and trees.

    It is the same end for every seed and size of cube, so that cutting the scan again keeps its sides.
    """
    trained = len(cubes) - _held_out(len(cubes), test_fraction)
    for place, cube in enumerate(cubes):
        cube.split = cube.split or ("train" if place < trained else "test")


def _held_out(count: int, test_fraction: float) -> int:
    return min(max(round(test_fraction * count), test_fraction > 0), count - 1)


def assign_splits(records: Sequence[SpooledCloud], test_fraction: float, seed: int, are_cubes: bool) -> None:
    """Split the records that have none, so that test has `test_fraction` of each class.

    That is at least one shape, but never a class's last. Families and copies of one shape stay on one side,
    so that nothing in test was trained on. Only the cubes of a class's one scan are parted.
    """
    from scipy.cluster.hierarchy import DisjointSet

    copies = find_copies([record.signature for record in records])
    kin = DisjointSet([*copies, *(record.family for record in records)])
    for record, copy in zip(records, copies, strict=True):
        kin.merge(record.family, copy)
    groups, classes = defaultdict(list), defaultdict(list)
    for record in records:
        groups[kin[record.family]].append(record)
    for group in groups.values():
        classes[group[0].label].append(group)
    for label, members in classes.items():
        sides = [min({each.split for each in group} - {None}, key=_place, default=None) for group in members]
        if sides == [None] and len(_by_shape(members[0], are_cubes)) == 1:
            _split_scan(members[0], test_fraction)
        tested = sum(any(each.split == "test" for each in group) for group in members)
        held_out = _held_out(len(members), test_fraction) - tested
        ranks = iter(np.random.default_rng(derive_seed("split", seed, label)).permutation(sides.count(None)))
        for group, side in zip(members, sides, strict=True):
            side = side or ("test" if next(ranks) < held_out else "train")
            for record in group:
                record.split = record.split or side


def _place(split: str | None) -> tuple[int, str]:
    return _USUAL_ORDER.get(str(split), 3), str(split)


def shuffled_splits(records: Sequence[SpooledCloud], seed: int) -> dict[str, list[SpooledCloud]]:
    """Return each split in random order: sources are often sorted, and a stream shuffles only so far."""
    splits = defaultdict(list)
    for record in records:
        splits[str(record.split)].append(record)
    shuffled = {}
    for split in sorted(splits, key=_place):
        order = np.random.default_rng(derive_seed("order", seed, split)).permutation(len(splits[split]))
        shuffled[split] = [splits[split][index] for index in order]
    return shuffled
