"""Which test shapes were in a run's pretraining data, told by their models' ids and by their content."""

import hashlib
import re
from contextlib import suppress
from pathlib import PurePosixPath

import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.core.fields import GEOMETRY
from ssl3d.core.files import atomically
from ssl3d.core.settings import digest
from ssl3d.core.workspace import Workspace
from ssl3d.data import Dataset, DatasetInfo, describe, open_dataset
from ssl3d.features.shapes import Shapes
from ssl3d.runs import Record
from ssl3d.training.run_settings import CONTROL

_FORMAT = 1
_ID, _SAMPLE, _FRAME = range(3)
_POINTS_HASHED = 16
_SHAPENET = ("ShapeNet55", "ShapeNetPart", "DensePoint")


def seen_shapes(
    workspace: Workspace, run: Record, dataset: Dataset, splits: list[str], rows: np.ndarray
) -> np.ndarray:
    """Tell for each of `rows`, which count through `splits`, whether `run` was pretrained on that shape.

    It raises `BadInput` where that cannot be told.
    """
    seen = np.zeros(len(rows), bool)
    if run.settings["dataset"] == CONTROL:
        return seen
    pretraining = describe(workspace, run.settings["dataset"])
    if pretraining.fingerprint != run.identity["data"]["fingerprint"]:
        raise BadInput(f"'{pretraining.name}' no longer holds the data that the run was pretrained on.")
    for member in (describe(workspace, name) for name in pretraining.datasets):
        generator = member.origin.get("generator")
        if generator != dataset.info.origin.get("generator"):
            continue
        if generator:  # A generated train split is the start of every larger one, and no test split is in it.
            seen |= (splits[0] == "train") & (
                rows < min(member.splits["train"], dataset.info.splits["train"])
            )
            continue
        tested = np.concatenate([shape_keys(workspace, dataset, split) for split in splits])
        trained = shape_keys(workspace, open_dataset(workspace, member.name), "train")
        _require_ids(dataset.info, tested, member, trained)
        seen |= _shared(tested, trained)[rows]
    return seen


def shared_shapes(workspace: Workspace, tested: Shapes, trained: Shapes) -> np.ndarray:
    """Tell which `tested` shapes are among the `trained`, which may be of another dataset."""

    def places(shapes: Shapes) -> np.ndarray:
        sizes = shapes.dataset.info.splits
        starts = dict(zip(sorted(sizes), np.cumsum([0, *map(sizes.get, sorted(sizes))]), strict=False))
        return np.concatenate([starts[x] + np.arange(sizes[x]) for x in shapes.splits])[shapes.rows]

    def keys(shapes: Shapes) -> np.ndarray:
        return np.concatenate([shape_keys(workspace, shapes.dataset, x) for x in shapes.splits])[shapes.rows]

    if tested.dataset.info.fingerprint == trained.dataset.info.fingerprint:
        return np.isin(places(tested), places(trained))
    return _shared(keys(tested), keys(trained))


def shape_keys(workspace: Workspace, dataset: Dataset, split: str) -> np.ndarray:
    """Return three hashes (n, 3) of each shape, of which any one identifies it. 0 stands for none.

    The first is of its model's id. The others are the two halves of what the packer hashes: the normalised
    points, which a copy in other units shares, and their centre and scale, which another sample shares.
    """
    path = workspace.cache / "shape-keys" / f"{digest(_FORMAT, dataset.info.fingerprint, split)}.npy"
    with suppress(FileNotFoundError, ValueError, EOFError):
        return np.load(path)
    ids = [_hash(_model_id(dataset.info, name).encode()) for name in dataset.names(split)]
    contents = [
        (
            _hash(points[:_POINTS_HASHED].tobytes()),
            _hash(np.array([*sorted(abs(centre)), scale], "f4").tobytes()),
        )
        for block in dataset.blocks(split, GEOMETRY)
        for points, centre, scale in zip(
            *(block[x].numpy() for x in ("points", "centre", "scale")), strict=True
        )
    ]
    keys = np.column_stack([np.array(ids, np.uint64), np.array(contents, np.uint64)])
    with atomically(path) as scratch, scratch.open("wb") as file:
        np.save(file, keys)
    return keys


def _shared(tested: np.ndarray, trained: np.ndarray) -> np.ndarray:
    def single(keys: np.ndarray) -> np.ndarray:
        distinct, counts = np.unique(keys, return_counts=True)
        return distinct[counts == 1]

    # Clouds that came normalised can share a centre and a scale, which then identify none of them.
    frames = np.intersect1d(single(tested[:, _FRAME]), single(trained[:, _FRAME]))
    by_id = np.isin(tested[:, _ID], trained[:, _ID]) & (tested[:, _ID] > 0)
    return by_id | np.isin(tested[:, _SAMPLE], trained[:, _SAMPLE]) | np.isin(tested[:, _FRAME], frames)


def _model_id(data: DatasetInfo, name: str) -> str:
    """Return the id by which a shape is known beyond its dataset, or nothing. Users' file names are none."""
    if "/" not in name and data.comes_from(*_SHAPENET):
        return re.sub(r"^\d{8}-", "", name)
    if "/" not in name and data.comes_from("ModelNet"):
        return name
    shapenet_id = re.search("[0-9a-f]{28,32}$", PurePosixPath(name).stem)
    return shapenet_id[0] if shapenet_id else ""


def _require_ids(first: DatasetInfo, first_keys: np.ndarray, second: DatasetInfo, keys: np.ndarray) -> None:
    """Refuse two samplings of ShapeNet's models, if one of them does not name its models."""
    if first.comes_from(*_SHAPENET) and second.comes_from(*_SHAPENET) and first.origin != second.origin:
        for data, own in ((first, first_keys), (second, keys)):
            if not own[:, _ID].any():
                raise BadInput(
                    f"'{first.name}' and '{second.name}' share models, but the files of '{data.name}' do not "
                    "name theirs. Pack ShapeNetPart from its text files."
                )


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha1(content).digest()[:8]) if content else 0
