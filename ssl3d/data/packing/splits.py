"""The split of shapes that come without one, and the order in which a split is stored."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ssl3d.core.errors import Damaged
from ssl3d.core.files import read_document, write_document
from ssl3d.core.settings import derive_seed
from ssl3d.core.workspace import Workspace
from ssl3d.data.dataset import Dataset
from ssl3d.data.packing.copies import find_copies
from ssl3d.data.packing.spool import SpooledCloud, frame_key

log = logging.getLogger(__name__)

FORMAT = 1
_USUAL_ORDER = {"train": 0, "val": 1, "test": 2}


class Placement(NamedTuple):
    """The split in which a pack put a shape."""

    name: str
    split: str
    frame: str
    signature: list[float]
    """Empty where only the stored cloud is known."""


def _placements_file(workspace: Workspace, name: str) -> Path:
    """It lies outside the dataset, since models that were trained on a shape outlive the shape's pack."""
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


def keep_splits(records: Sequence[SpooledCloud], earlier: Sequence[Placement]) -> None:
    """Give each shape its earlier split. It is known by its geometry, or else, once edited, by its name."""
    signed = [each for each in earlier if each.signature]
    if not earlier:
        return
    copies = find_copies([each.signature for each in records] + [each.signature for each in signed])
    by_copy = {copy: each.split for copy, each in zip(copies[len(records) :], signed, strict=True)}
    by_both = {(each.name, each.frame): each.split for each in earlier}
    by_frame, by_name = (
        {each.frame: each.split for each in earlier},
        {each.name: each.split for each in earlier},
    )
    for record, copy in zip(records, copies, strict=False):
        same = by_both.get((record.name, record.frame)) or by_frame.get(record.frame)
        record.split = same or by_copy.get(copy) or by_name.get(record.name)


def assign_splits(records: Sequence[SpooledCloud], test_fraction: float, seed: int) -> None:
    """Split the records that have none, so that test has `test_fraction` of each class.

    That is at least one shape, but never a class's last. Families and copies of one shape stay on one side,
    so that nothing in test was trained on.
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
        held_out = min(max(round(test_fraction * len(members)), test_fraction > 0), len(members) - 1)
        held_out -= sides.count("test")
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
