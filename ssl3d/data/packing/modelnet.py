"""ModelNet (Wu et al., 2015) in its four distributions, and the few-shot folds of Point-BERT."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.data.packing.archives import find_ply_data, read_pickle
from ssl3d.data.packing.layout import Item, Layout, SourceFile, find, read_list, single
from ssl3d.data.readers.checks import cleaned
from ssl3d.data.readers.folders import is_shape
from ssl3d.data.shapes.shape import Shape

CLASSES = {
    "40": """airplane bathtub bed bench bookshelf bottle bowl car chair cone cup curtain desk door dresser
        flower_pot glass_box guitar keyboard lamp laptop mantel monitor night_stand person piano plant radio
        range_hood sink sofa stairs stool table tent toilet tv_stand vase wardrobe xbox""".split(),  # noqa: SIM905
    "10": "bathtub bed chair desk dresser monitor night_stand sofa table toilet".split(),  # noqa: SIM905
}
_PUBLISHED = {"40": {"train": 9843, "test": 2468}, "10": {"train": 3991, "test": 908}}


def hdf5(files: Sequence[Path]) -> Iterator[Layout]:
    for root, entries in find_ply_data(files, with_parts=False):
        names = root / "shape_names.txt"
        classes = read_list(names) if names.exists() else CLASSES["40"]
        yield Layout(
            "modelnet40",
            "ModelNet40 (HDF5)",
            root,
            entries,
            classes,
            keep_order=True,
            archives=True,
            published={"train": 9840, "test": 2468},
        )


def _modelnet(size: str, form: str, root: Path, entries: list[SourceFile]) -> Layout:
    title = f"ModelNet{size} ({form})"
    return Layout(f"modelnet{size}", title, root, entries, CLASSES[size], published=_PUBLISHED[size])


def cache(files: Sequence[Path]) -> Iterator[Layout]:
    for root, _ in find(files, r"modelnet40_(train|test)_8192pts_fps\.dat"):
        entries = [
            SourceFile(root / f"modelnet40_{split}_8192pts_fps.dat", partial(_read_cache, split=split))
            for split in ("train", "test")
        ]
        yield replace(_modelnet("40", "Point-BERT cache", root, entries), keep_order=True, archives=True)


def _read_cache(path: Path, split: str) -> Iterator[Item]:
    for row, (points, label) in enumerate(zip(*read_pickle(path), strict=True)):
        yield Item(f"{split}/{row}", cleaned(Shape(points[:, :3]), published=True), int(label.item()), split)


def resampled(files: Sequence[Path]) -> Iterator[Layout]:
    """Recognise the text download. It lists ModelNet10 too, which is a part of ModelNet40."""
    for size, classes in CLASSES.items():
        for root, _ in find(files, rf"modelnet{size}_(train|test)\.txt"):
            if not any((root / name).is_dir() for name in classes):
                continue
            entries = []
            for split in ("train", "test"):
                for model in read_list(listing := root / f"modelnet{size}_{split}.txt"):
                    if (name := model.rpartition("_")[0]) not in classes:
                        raise BadInput(f"{listing} names '{model}', which is no model. Download it again.")
                    entries.append(single(root / name / f"{model}.txt", model, classes.index(name), split))
            yield replace(_modelnet(size, "resampled text", root, entries), keep_order=True)


def meshes(files: Sequence[Path]) -> Iterator[Layout]:
    for root, matches in find(files, r"(\w+)/(train|test)/\1_\d{4}\.off"):
        present = {match[1] for match in matches.values()}
        small = set(CLASSES["10"])
        size = "10" if present == small or (present < small and "10" in root.name) else "40"
        # With other classes or other shapes among them, it is the user's own collection.
        others = (path for path in files if path not in matches and is_shape(path))
        if present <= set(CLASSES[size]) and not any(root in path.parent.parents for path in others):
            entries = [
                single(path, path.stem, CLASSES[size].index(match[1]), match[2])
                for path, match in matches.items()
            ]
            yield replace(_modelnet(size, "OFF meshes", root, entries), up="z")


def fewshot(files: Sequence[Path]) -> Iterator[Layout]:
    for root, matches in find(files, r"(\d+)way_?(\d+)shot/(\d+)\.pkl"):
        entries = [
            SourceFile(path, partial(_read_fold, fold="{}w{}s-{}".format(*match.groups())))
            for path, match in matches.items()
        ]
        # Labels count within an episode, so they stand for other classes in each fold.
        classes = [f"way {way}" for way in range(max(int(match[1]) for match in matches.values()))]
        notes = [] if len(entries) == 40 else [f"It has {len(entries)} folds, and the published set has 40."]
        title = "the ModelNet40 few-shot folds"
        yield Layout("modelnet40-fewshot", title, root, entries, classes, keep_order=True, notes=notes)


def _read_fold(path: Path, fold: str) -> Iterator[Item]:
    episode = read_pickle(path)
    for split in ("train", "test"):
        for row, (points, label, original) in enumerate(episode[split]):
            name = f"{CLASSES['40'][np.asarray(original).item()]}/{row}"
            yield Item(
                name,
                cleaned(Shape(points[:, :3]), published=True),
                np.asarray(label).item(),
                f"{fold}-{split}",
            )
