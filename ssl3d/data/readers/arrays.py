"""NumPy's NPY and NPZ files. Neither is ever unpickled."""

import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.columns import from_records, from_unnamed
from ssl3d.data.readers.meshes import triangulate
from ssl3d.data.readers.shape import MOST_BYTES, Shape, check_count

_MOST_COLUMNS = 16
_POINT_KEYS = ("points", "xyz", "vertices", "pos", "coord", "pointcloud")


def read_npy(path: Path) -> Shape:
    # Mapping compares the size that the header claims with the file's, before anything is allocated.
    return _from_array(np.asarray(np.lib.format.open_memmap(path, "r")))


def read_npz(path: Path) -> Shape:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MOST_BYTES:
            raise BadInput(f"it unpacks to more than the limit of {MOST_BYTES >> 30} GiB; thin it out")
    with np.load(path) as arrays:
        points = _first_of(arrays, *_POINT_KEYS, *(arrays if len(arrays) == 1 else ()))
        if points is None:
            raise BadInput(f"none of its arrays ({', '.join(arrays)}) is named 'points'; rename one")
        shape = _from_array(points)
        colors = _first_of(arrays, "colors", "colours", "color", "rgb")
        parts = _first_of(arrays, "parts", "labels")
        faces = _first_of(arrays, "faces", "triangles")
    count = len(shape.points)
    if colors is not None and colors.shape in ((count, 3), (count, 4)):
        shape = replace(shape, colors=colors[:, :3])
    if parts is not None and parts.shape == (count,) and parts.dtype.kind in "iuf":
        shape = replace(shape, parts=parts)
    return shape if faces is None else replace(shape, triangles=triangulate(faces))


def _first_of(arrays: Mapping[str, np.ndarray], *keys: str) -> np.ndarray | None:
    return next((arrays[key] for key in keys if key in arrays), None)


def _from_array(array: np.ndarray) -> Shape:
    if array.dtype.names:
        check_count(array.size, "points")
        return from_records(array.ravel())
    table = array[0] if array.ndim == 3 and len(array) == 1 else array
    if table.ndim == 2 and len(table) in (3, 6) and table.shape[1] > _MOST_COLUMNS:
        table = table.T
    if table.ndim != 2 or not 3 <= table.shape[1] <= _MOST_COLUMNS or table.dtype.kind not in "iuf":
        raise BadInput(
            f"it holds {array.dtype} of shape {array.shape}; save one cloud a file, as (N, 3) numbers"
        )
    check_count(len(table), "points")
    return from_unnamed(table)
