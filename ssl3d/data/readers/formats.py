"""The reader of each file extension."""

import warnings
from collections.abc import Callable
from pathlib import Path

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.arrays import read_npy, read_npz
from ssl3d.data.readers.meshes import read_obj, read_off, read_stl
from ssl3d.data.readers.pcd import read_pcd
from ssl3d.data.readers.ply import read_ply
from ssl3d.data.readers.shape import MOST_BYTES, Shape, cleaned, reading
from ssl3d.data.readers.tables import read_table

READERS: dict[str, Callable[[Path], Shape]] = {
    ".ply": read_ply,
    ".obj": read_obj,
    ".off": read_off,
    ".stl": read_stl,
    ".pcd": read_pcd,
    ".npy": read_npy,
    ".npz": read_npz,
    **dict.fromkeys((".xyz", ".txt", ".csv", ".pts", ".tsv", ".asc", ".xyzn", ".xyzrgb"), read_table),
}
UNSUPPORTED = {".las", ".laz", ".e57", ".ptx", ".glb", ".gltf", ".fbx", ".dae", ".3mf", ".step", ".stp"}
"""Formats that hold shapes too. Their files are reported, and not passed over like pictures."""


def read_shape(path: Path | str) -> Shape:
    """All finite points of a file, in float64 and in its own coordinates. Raises `Unreadable`."""
    path = Path(path)
    with reading(path), warnings.catch_warnings(action="ignore"):
        size = path.stat().st_size
        if path.suffix.lower() not in READERS:
            raise BadInput(f"its format is not supported; convert it to one of {' '.join(READERS)}")
        if not size:
            raise BadInput("it is empty")
        if size > MOST_BYTES:
            raise BadInput(f"it is larger than the limit of {MOST_BYTES >> 30} GiB; thin it out")
        return cleaned(READERS[path.suffix.lower()](path))
