"""The split of shapes that come without one, and the order in which a split is stored."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ssl3d.core.settings import derive_seed
from ssl3d.data.packing.spool import SpooledCloud

_USUAL_ORDER = {"train": 0, "val": 1, "test": 2}


def assign_splits(records: Sequence[SpooledCloud], test_fraction: float, seed: int) -> None:
    """Hold out `test_fraction` of each class: at least one shape, but never its last.

    Families and copies of one cloud stay on one side, so that nothing in test was trained on.
    """
    from scipy.cluster.hierarchy import DisjointSet

    kin = DisjointSet(key for record in records for key in (record.family, record.content))
    for record in records:
        kin.merge(record.family, record.content)
    groups = defaultdict(list)
    for record in records:
        groups[kin[record.family]].append(record)
    classes = defaultdict(list)
    for group in groups.values():
        classes[group[0].label].append(group)
    for label, members in classes.items():
        held_out = min(max(round(test_fraction * len(members)), test_fraction > 0), len(members) - 1)
        ranks = np.random.default_rng(derive_seed("split", seed, label)).permutation(len(members))
        for group, rank in zip(members, ranks, strict=True):
            for record in group:
                record.split = "test" if rank < held_out else "train"


def shuffled_splits(records: Sequence[SpooledCloud], seed: int) -> dict[str, list[SpooledCloud]]:
    """Return each split in random order: sources are often sorted, and a stream shuffles only so far."""
    splits = defaultdict(list)
    for record in records:
        splits[str(record.split)].append(record)
    shuffled = {}
    for split in sorted(splits, key=lambda split: (_USUAL_ORDER.get(split, 3), split)):
        order = np.random.default_rng(derive_seed("order", seed, split)).permutation(len(splits[split]))
        shuffled[split] = [splits[split][index] for index in order]
    return shuffled
