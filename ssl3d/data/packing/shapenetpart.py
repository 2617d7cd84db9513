"""ShapeNetPart (Yi et al., 2016) in its three layouts, and its coloured DensePoint (Cao and Nagao, 2019)."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.data.packing.archives import find_ply_data
from ssl3d.data.packing.layout import Item, Layout, SourceFile, find
from ssl3d.data.packing.own import SPLIT_FOLDERS
from ssl3d.data.packing.shapenet import SYNSETS
from ssl3d.data.readers.checks import cleaned, reading
from ssl3d.data.readers.formats import read_shape
from ssl3d.data.readers.ply import read_header
from ssl3d.data.shapes.shape import Shape

_PART_COUNTS = {
    "airplane": 4, "bag": 2, "cap": 2, "car": 4, "chair": 4, "earphone": 3, "guitar": 3, "knife": 2,
    "lamp": 4, "laptop": 2, "motorbike": 6, "mug": 2, "pistol": 3, "rocket": 3, "skateboard": 3, "table": 3,
}  # fmt: skip
CLASSES = list(_PART_COUNTS)
CLASS_PARTS = [list(range(*ends)) for ends in pairwise(accumulate(_PART_COUNTS.values(), initial=0))]
_SPLIT_LISTS = r"shuffled_(train|val|test)_file_list\.json"
_DENSEPOINT_FIELDS = ["x", "y", "z", "red", "green", "blue", "nx", "ny", "nz", "label"]


def _shapenetpart(form: str, root: Path, entries: list[SourceFile]) -> Layout:
    published = {"train": 12137, "val": 1870, "test": 2874}
    title = f"ShapeNetPart ({form})"
    return Layout("shapenetpart", title, root, entries, CLASSES, CLASS_PARTS, published=published)


def hdf5(files: Sequence[Path]) -> Iterator[Layout]:
    for root, entries in find_ply_data(files, with_parts=True):
        yield replace(_shapenetpart("HDF5", root, entries), archives=True)


def text(files: Sequence[Path]) -> Iterator[Layout]:
    for form, pattern, read in (
        ("text with normals", "{}/{}.txt", _read_with_normals),
        ("pts and seg", "{}/points/{}.pts", _read_pts_and_seg),
    ):
        for root, _ in find(files, pattern.format(r"\d{8}", r"[\w-]+")):
            if not (root / "train_test_split").is_dir():
                continue
            entries = []
            for synset, model, split in _read_splits(sorted(root.glob("train_test_split/*"))):
                if SYNSETS.get(synset) not in CLASSES:
                    raise BadInput(f"The lists in {root} name '{synset}', which is no ShapeNetPart category.")
                label = CLASSES.index(SYNSETS[synset])
                entries.append(
                    SourceFile(root / pattern.format(synset, model), partial(read, label=label, split=split))
                )
            yield _shapenetpart(form, root, entries)


def _read_splits(files: Sequence[Path]) -> list[tuple[str, str, str]]:
    """Return the synset, model and split of each line of the official lists among `files`.

    A few models are in two lists. The official loaders put those in both splits.
    """
    listed = []
    for root, _ in find(files, _SPLIT_LISTS):
        for split in ("train", "val", "test"):
            with reading(path := root / f"shuffled_{split}_file_list.json"):
                for line in json.loads(path.read_bytes()):
                    synset, model = line.split("/")[-2:]
                    listed.append((synset, model, split))
    return list(dict.fromkeys(listed))


def _read_with_normals(path: Path, label: int, split: str) -> list[Item]:
    return [Item(path.stem, read_shape(path, "x,y,z,nx,ny,nz,part", published=True), label, split)]


def _read_pts_and_seg(path: Path, label: int, split: str) -> list[Item]:
    points = np.loadtxt(path, usecols=(0, 1, 2), ndmin=2)
    with reading(labels := path.parents[1] / "points_label" / f"{path.stem}.seg"):
        local = np.array(labels.read_bytes().split(), int)
        if len(local) != len(points):
            raise BadInput(f"it has {len(local):,} labels for {len(points):,} points")
    # These labels count from 1 within the category.
    shape = cleaned(Shape(points, parts=CLASS_PARTS[label][0] + local - 1), published=True)
    return [Item(path.stem, shape, label, split)]


def densepoint(files: Sequence[Path]) -> Iterator[Layout]:
    """Recognise DensePoint by its vertices, since copies name their folders differently."""
    clouds = [path for path in files if path.suffix == ".ply"]
    probes = clouds[:: 1 + len(clouds) // 16]
    if 2 * sum(map(_is_densepoint, probes)) <= len(probes):
        return
    root = Path(os.path.commonpath([path.parent for path in clouds]))
    listed = {model: split for _, model, split in _read_splits(files)}
    entries = []
    for path in clouds:
        folders = (SPLIT_FOLDERS.get(folder.lower()) for folder in path.parent.relative_to(root).parts)
        split = next(filter(None, folders), listed.get(path.stem))
        entries.append(SourceFile(path, partial(_read_densepoint, split=split)))
    yield Layout("densepoint", "DensePoint", root, entries, CLASSES, CLASS_PARTS)


def _is_densepoint(path: Path) -> bool:
    with suppress(BadInput), reading(path):
        rows, properties, _ = read_header(path)[1]["vertex"]
        return properties == _DENSEPOINT_FIELDS and (39_000 < rows < 41_000 or "ply_files" in path.parts)
    return False


def _read_densepoint(path: Path, split: str | None) -> list[Item]:
    shape = read_shape(path, published=True)
    if shape.colors is None or shape.parts is None or shape.parts[0] > CLASS_PARTS[-1][-1]:
        raise BadInput("it lacks DensePoint's colours or its part labels 0 to 49")
    label = next(label for label, parts in enumerate(CLASS_PARTS) if shape.parts[0] in parts)
    return [Item(path.stem, shape, label, split)]
