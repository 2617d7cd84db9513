"""The reader of each file extension."""

import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.arrays import read_npy, read_npz
from ssl3d.data.readers.columns import parse_columns
from ssl3d.data.readers.meshes import read_obj, read_off, read_stl
from ssl3d.data.readers.pcd import read_pcd
from ssl3d.data.readers.ply import read_ply
from ssl3d.data.readers.scenes import read_gltf, read_step
from ssl3d.data.readers.shape import MOST_BYTES, Shape, cleaned, reading
from ssl3d.data.readers.surveys import read_e57, read_las
from ssl3d.data.readers.tables import read_table

TABLES = dict.fromkeys((".xyz", ".txt", ".csv", ".pts", ".tsv", ".asc", ".xyzn", ".xyzrgb"), read_table)
TABLES |= {".npy": read_npy, ".npz": read_npz}
"""The formats whose columns may have no names."""
READERS: dict[str, Callable[..., Shape]] = {
    ".ply": read_ply,
    ".obj": read_obj,
    ".off": read_off,
    ".stl": read_stl,
}
READERS |= {".pcd": read_pcd, ".las": read_las, ".laz": read_las, ".e57": read_e57, ".glb": read_gltf}
READERS |= {".gltf": read_gltf, ".step": read_step, ".stp": read_step, **TABLES}
UNSUPPORTED = {".ptx", ".fbx", ".dae", ".3mf", ".iges", ".igs", ".splat"}
"""Formats that hold shapes too. Their files are reported, and not passed over like pictures."""
_EXTRAS = {".e57": ("pye57", "e57"), ".step": ("cascadio", "step"), ".stp": ("cascadio", "step")}


def read_shape(path: Path | str, columns: str | None = None, *, published: bool = False) -> Shape:
    """Return a file's shape, `cleaned` and in its own coordinates, or raise `Unreadable`.

    `columns` names those of a table or an array, as in "id,x,y,z,intensity".
    """
    path, names = Path(path), parse_columns(columns)
    with reading(path), warnings.catch_warnings(action="ignore"):
        size, suffix = path.stat().st_size, path.suffix.lower()
        if suffix not in READERS:
            raise BadInput(f"its format is not supported; convert it to one of {' '.join(READERS)}")
        if suffix in _EXTRAS and not find_spec(_EXTRAS[suffix][0]):
            raise BadInput(
                f"its reader is an extra; install it with: pip install 'ssl3d[{_EXTRAS[suffix][1]}]'"
            )
        if not size:
            raise BadInput("it is empty")
        if size > MOST_BYTES:
            raise BadInput(f"it is larger than the limit of {MOST_BYTES >> 30} GiB; thin it out")
        return cleaned(TABLES[suffix](path, names) if suffix in TABLES else READERS[suffix](path), published)
