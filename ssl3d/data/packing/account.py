"""What `data pack` tells the user about what it stored."""

from collections.abc import Iterator, Mapping, Sequence

from ssl3d.core.fields import OPTIONAL_PER_POINT
from ssl3d.core.wording import counted
from ssl3d.data.info import DISTRIBUTIONS, DatasetInfo
from ssl3d.data.packing.copies import nearest_copies
from ssl3d.data.packing.layout import OWN_FILES, Layout
from ssl3d.data.packing.spool import SpooledCloud

_WORDS = {"colors": "colours", "parts": "part labels"}
_TURNS = {
    "x": "Turned from X up to Y up.",
    "y": "Took Y as up. If `ssl3d data show` has the shapes lying down, pack with --up z --replace.",
    "z": "Turned from Z up to Y up.",
}


def account(layout: Layout, splits: Mapping[str, Sequence[SpooledCloud]], info: DatasetInfo) -> Iterator[str]:
    records = [record for members in splits.values() for record in members]
    if layout.up != "y" or layout.name == OWN_FILES:
        yield _TURNS[layout.up]
    if layout.published and layout.published != info.splits:
        sizes = ", ".join(f"{count:,} {split}" for split, count in layout.published.items())
        yield f"The published set has {sizes}, so scores on this one are not comparable."
    if layout.name == OWN_FILES and info.name in DISTRIBUTIONS:
        yield f"This folder was not recognised as {info.name}, so scores on it are not comparable."
    if short := [record for record in records if record.points < info.points]:
        least = min(short, key=lambda record: record.points)
        yield (
            f"Repeated points in {counted(len(short), 'cloud')} with fewer than {info.points:,}; "
            f"{least.name} has only {least.points:,}."
        )
    kept = [_WORDS.get(field, field) for field in OPTIONAL_PER_POINT if field in info.fields]
    yield f"Kept {', '.join(['coordinates', *kept])} and each shape's size."
    for field in OPTIONAL_PER_POINT:
        lacking = [record.name for record in records if field not in record.fields]
        words = _WORDS.get(field, field)
        if 0 < len(lacking) < len(records):
            yield f"Stored no {words}: {len(lacking):,} of the shapes have none, such as {min(lacking)}."
    train, test = splits.get("train", []), splits.get("test", [])
    trained = list({tuple(record.signature) for record in train})
    originals = nearest_copies([record.signature for record in test], trained)
    # The cubes of one scan share its signature, and are no copies of each other.
    parted = {record.family for record in train if layout.cube}
    if copies := [
        x.name for x, of in zip(test, originals, strict=True) if of is not None and x.family not in parted
    ]:
        yield f"Copies of train shapes make up {len(copies):,} of the test shapes, such as {min(copies)}."
    if not layout.published and train:
        untrained = {record.label for record in records} - {record.label for record in train}
        if names := sorted(layout.classes[label] for label in untrained if label is not None):
            yield f"These classes have no train shapes: {', '.join(names)}."
