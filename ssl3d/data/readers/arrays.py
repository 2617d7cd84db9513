"""NumPy's NPY and NPZ files. Neither is ever unpickled."""

import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.checks import MOST_BYTES, check_count
from ssl3d.data.readers.columns import from_named, from_unnamed
from ssl3d.data.shapes.polygons import with_polygons
from ssl3d.data.shapes.shape import Shape

_MOST_COLUMNS = 16
_KEYS = {
    "points": ("points", "xyz", "vertices", "pos", "coord", "coords", "pointcloud"),
    "colors": ("colors", "colours", "color", "colour", "rgb"),
    "normals": ("normals", "normal"),
    "intensity": ("intensity", "strength"),
    "parts": ("parts", "labels", "label", "segment", "segment20"),
    "triangles": ("faces", "triangles"),
}


def companions(path: Path) -> list[Path]:
    """Return the files that hold the other fields of a `coord.npy`, such as `color.npy` beside it."""
    if path.suffix != ".npy" or path.stem not in _KEYS["points"]:
        return []
    beside = (path.with_stem(key) for field, keys in _KEYS.items() if field != "points" for key in keys)
    return list(filter(Path.exists, beside))


def read_npy(path: Path, names: list[str]) -> Shape:
    # Mapping compares the size that the header claims with the file's, before anything is allocated.
    arrays = {file.stem: np.asarray(open_memmap(file, "r")) for file in [path, *companions(path)]}
    return _from_arrays(arrays if len(arrays) > 1 else {"points": arrays[path.stem]}, names)


def read_npz(path: Path, names: list[str]) -> Shape:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MOST_BYTES:
            raise BadInput(f"it unpacks to more than the limit of {MOST_BYTES >> 30} GiB; thin it out")
    with np.load(path) as arrays:
        return _from_arrays(arrays if len(arrays) != 1 else {"points": arrays[arrays.files[0]]}, names)


def _from_arrays(arrays: Mapping[str, np.ndarray], names: list[str]) -> Shape:
    keys = {field: key for field, options in _KEYS.items() for key in options[::-1] if key in arrays}
    if "points" not in keys:
        raise BadInput(f"none of its arrays ({', '.join(arrays)}) is named 'points'; rename one")
    shape, unused = _from_array(arrays[keys["points"]], names), set(arrays) - {keys.pop("points")}
    for field, key in keys.items():
        values, count = arrays[key].squeeze(), len(shape.points)
        fitting = [(count, 3), (count, 4)] if field in ("colors", "normals") else [(count,)]
        if field == "triangles":
            shape = with_polygons(shape, np.atleast_2d(values))
        elif values.shape in fitting and values.dtype.kind in "iuf":
            shape = replace(shape, **{field: values[:, :3] if values.ndim == 2 else values})  # type: ignore[arg-type]
        else:
            continue
        unused.remove(key)
    return shape.leaving_out("these arrays", sorted(unused))


def _from_array(array: np.ndarray, names: list[str]) -> Shape:
    if array.dtype.names:
        check_count(array.size, "points")
        return from_named(array.dtype.names, [array[name].ravel() for name in array.dtype.names])
    table = array[0] if array.ndim == 3 and len(array) == 1 else array
    if table.ndim == 2 and len(table) in (3, 6) and table.shape[1] > _MOST_COLUMNS:
        table = table.T
    widths = range(3, max(_MOST_COLUMNS, len(names)) + 1)
    if table.ndim != 2 or table.shape[1] not in widths or table.dtype.kind not in "iuf":
        raise BadInput(f"it holds {array.dtype} of shape {array.shape}; save one cloud a file, as (N, 3)")
    check_count(len(table), "points")
    return from_named(names, list(table.T)) if names else from_unnamed(table)
