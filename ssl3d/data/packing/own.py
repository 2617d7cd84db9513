"""Users' own folders: subfolders are classes, and `train` and `test` folders are splits."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import NoReturn

from ssl3d.core.errors import BadInput
from ssl3d.core.wording import counted
from ssl3d.data.packing.layout import Layout, SourceFile, single
from ssl3d.data.readers.folders import is_shape, no_shapes, plain_name

OWN_FILES = "files"
SPLIT_FOLDERS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SIMPLESHAPE = re.compile(r"points\d+(_sym)?\.(txt|npz)")


def own_files(root: Path, files: Sequence[Path], with_classes: bool) -> Layout:
    shapes = list(filter(is_shape, files))
    # The published SimpleShape files are such a folder, with the symmetries of each shape beside it.
    published = all(_SIMPLESHAPE.fullmatch(path.name) for path in shapes)
    shapes = [path for path in shapes if not (published and path.stem.endswith("_sym"))]
    if not shapes:
        raise no_shapes(root)
    names = [PurePath(plain_name(str(path.relative_to(root)))) for path in shapes]
    splits, folders = _take_splits(root, names)
    classes = _take_classes(folders) if with_classes and any(folders) else [""] * len(names)
    labels = {name: label for label, name in enumerate(sorted(set(filter(None, classes))))}
    entries = [
        single(path, str(name), labels.get(kind), split, family=str(name.with_suffix("")))
        if kind or not labels
        else SourceFile(path, _refuse_stray)
        for path, name, kind, split in zip(shapes, names, classes, splits, strict=True)
    ]
    title = "SimpleShape files" if published else "a folder of shapes"
    return Layout(OWN_FILES, title, root, entries, list(labels), notes=_passed_over(set(files) - set(shapes)))


def _take_splits(root: Path, names: list[PurePath]) -> tuple[list[str | None], list[tuple[str, ...]]]:
    """Return each file's split, and its other folders. A `train` among other classes is the vehicle."""
    folders = [name.parts[:-1] for name in names]
    for depth in range(min(map(len, folders))):
        splits = [SPLIT_FOLDERS.get(parts[depth].lower()) for parts in folders]
        if all(splits):
            return splits, [parts[:depth] + parts[depth + 1 :] for parts in folders]
    marks = [{SPLIT_FOLDERS.get(part.lower()) for part in parts} - {None} for parts in folders]
    if any(mark - {"train"} for mark in marks):
        stray = min(zip(map(bool, marks), names, strict=True))[1]
        raise BadInput(
            f"{root} has folders named like splits, but {stray} is in none at the depth of the others. "
            "Put every shape in SPLIT/CLASS/ or CLASS/SPLIT/, or rename those folders."
        )
    return [None] * len(names), folders


def _take_classes(folders: list[tuple[str, ...]]) -> list[str]:
    """Return each file's class: its first folder below any that wraps all others. A stray file has none."""
    while len({parts[:1] for parts in folders}) == 1 and all(len(parts) > 1 for parts in folders):
        folders = [parts[1:] for parts in folders]
    return [parts[0] if parts else "" for parts in folders]


def _refuse_stray(path: Path) -> NoReturn:
    raise BadInput("it is in none of the class folders; move it into one, or pass --no-classes")


def _passed_over(others: set[Path]) -> list[str]:
    kinds = Counter(plain_name(path.suffix.lower() or path.name) for path in sorted(others))
    listing = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common(8))
    return [f"Passed over {counted(len(others), 'other file')}: {listing}."] if others else []
