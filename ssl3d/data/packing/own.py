"""Users' own folders: subfolders are classes, and `train` and `test` folders are splits."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path, PurePath
from typing import NoReturn

from ssl3d.core.errors import BadInput
from ssl3d.core.wording import counted
from ssl3d.data.packing.layout import OWN_FILES, Item, Layout, SourceFile
from ssl3d.data.packing.settings import PackSettings
from ssl3d.data.readers import read_shape
from ssl3d.data.readers.arrays import companions
from ssl3d.data.readers.folders import no_shapes, plain_name, shapes_among

SPLIT_FOLDERS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_Z_UP = (".las", ".laz", ".e57")
_SIMPLESHAPE = re.compile(r"points\d+(_sym)?\.(txt|npz)")


def own_files(root: Path, files: Sequence[Path], settings: PackSettings) -> Layout:
    shapes = shapes_among(files)
    # The published SimpleShape files are such a folder, with the symmetries of each shape beside it.
    published = all(_SIMPLESHAPE.fullmatch(path.name) for path in shapes)
    shapes = [path for path in shapes if not (published and path.stem.endswith("_sym"))]
    if not shapes:
        raise no_shapes(root)
    # A folder that holds one shape as several arrays stands for that shape.
    beside = {path: others for path in shapes if (others := companions(path))}
    places = (path.parent if path in beside and path.parent != root else path for path in shapes)
    names = [PurePath(plain_name(str(place.relative_to(root)))) for place in places]
    splits, folders = _take_splits(root, names)
    classes = _take_classes(folders) if not settings.no_classes and any(folders) else [""] * len(names)
    labels = {name: label for label, name in enumerate(sorted(set(filter(None, classes))))}
    read = partial(_read_own, columns=settings.columns, published=published)
    entries = [
        SourceFile(path, partial(read, name=str(name), split=split), labels.get(kind), beside.get(path, ()))
        if kind or not labels
        else SourceFile(path, _refuse_classless)
        for path, name, kind, split in zip(shapes, names, classes, splits, strict=True)
    ]
    return Layout(
        OWN_FILES,
        "SimpleShape files" if published else "a folder of shapes",
        root,
        entries,
        list(labels),
        up="z" if all(path.suffix.lower() in _Z_UP for path in shapes) else "y",
        cube=settings.cube,
        drop_strays=not published,
        notes=_passed_over(set(files).difference(shapes, *beside.values())),
    )


def _read_own(
    path: Path, name: str, split: str | None, columns: str | None, published: bool
) -> Iterator[Item]:
    family = name.removesuffix(path.suffix)
    yield Item(name, read_shape(path, columns, published=published), split=split, family=family)


def _take_splits(root: Path, names: list[PurePath]) -> tuple[list[str | None], list[tuple[str, ...]]]:
    """Return each file's split, and its other folders. A `train` beside other classes is a class too."""
    folders = [name.parts[:-1] for name in names]
    for depth in range(min(map(len, folders))):
        splits = [SPLIT_FOLDERS.get(parts[depth].lower()) for parts in folders]
        if all(splits):
            return splits, [parts[:depth] + parts[depth + 1 :] for parts in folders]
    marks = [{SPLIT_FOLDERS.get(part.lower()) for part in parts} - {None} for parts in folders]
    if any(mark - {"train"} for mark in marks):
        loose = min(zip(map(bool, marks), names, strict=True))[1]
        raise BadInput(
            f"{root} has folders named like splits, but {loose} is in none at the depth of the others. "
            "Put every shape in SPLIT/CLASS/ or CLASS/SPLIT/, or rename those folders."
        )
    return [None] * len(names), folders


def _take_classes(folders: list[tuple[str, ...]]) -> list[str]:
    """Return each file's class: its first folder below any that wraps all others. A loose file has none."""
    while len({parts[:1] for parts in folders}) == 1 and all(len(parts) > 1 for parts in folders):
        folders = [parts[1:] for parts in folders]
    return [parts[0] if parts else "" for parts in folders]


def _refuse_classless(path: Path) -> NoReturn:
    raise BadInput("it is in none of the class folders; move it into one, or pass --no-classes")


def _passed_over(others: set[Path]) -> list[str]:
    kinds = Counter(plain_name(path.suffix.lower() or path.name) for path in sorted(others))
    listing = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common(8))
    if not others:
        return []
    example = plain_name(min(others).name)
    return [f"Passed over {counted(len(others), 'other file')}, such as {example}: {listing}."]
