"""The reader of each file extension."""

import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.arrays import read_npy, read_npz
from ssl3d.data.readers.checks import MOST_BYTES, cleaned, reading
from ssl3d.data.readers.columns import parse_columns
from ssl3d.data.readers.meshes import read_obj, read_off, read_stl
from ssl3d.data.readers.pcd import read_pcd
from ssl3d.data.readers.ply import read_ply
from ssl3d.data.readers.scenes import read_gltf, read_step
from ssl3d.data.readers.surveys import read_e57, read_las
from ssl3d.data.readers.tables import read_table
from ssl3d.data.shapes.shape import Shape

Reader = Callable[..., Shape]
_SUFFIXES: dict[Reader, str] = {
    read_ply: ".ply",
    read_obj: ".obj",
    read_off: ".off",
    read_stl: ".stl",
    read_pcd: ".pcd",
    read_las: ".las .laz",
    read_e57: ".e57",
    read_gltf: ".glb .gltf",
    read_step: ".step .stp",
    read_table: ".xyz .txt .csv .pts .tsv .asc .xyzn .xyzrgb",
    read_npy: ".npy",
    read_npz: ".npz",
}
READERS = {suffix: read for read, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
UNSUPPORTED = {".ptx", ".fbx", ".dae", ".3mf", ".iges", ".igs", ".splat"}
"""These formats hold shapes too, so their files are reported and not passed over like pictures."""
_TAKE_COLUMNS = (read_table, read_npy, read_npz)
_EXTRAS: dict[Reader, tuple[str, str]] = {read_e57: ("pye57", "e57"), read_step: ("cascadio", "step")}
"""These readers need a package, which comes with an extra of ssl3d."""


def read_shape(path: Path | str, columns: str | None = None, *, published: bool = False) -> Shape:
    """Return a file's shape, `cleaned` and in its own coordinates, or raise `Unreadable`.

    `columns` names the columns of a table or an array, as in "id,x,y,z,intensity".
    """
    path, names = Path(path), parse_columns(columns)
    with reading(path), warnings.catch_warnings(action="ignore"):
        size, read = path.stat().st_size, READERS.get(path.suffix.lower())
        if not read:
            raise BadInput(f"its format is not supported; convert it to one of {' '.join(READERS)}")
        package, extra = _EXTRAS.get(read, ("", ""))
        if package and not find_spec(package):
            raise BadInput(f"its reader is an extra; install it with: pip install 'ssl3d[{extra}]'")
        if not size:
            raise BadInput("it is empty")
        if size > MOST_BYTES:
            raise BadInput(f"it is larger than the limit of {MOST_BYTES >> 30} GiB; thin it out")
        return cleaned(read(path, names) if read in _TAKE_COLUMNS else read(path), published)
