"""OFF, OBJ and STL meshes. trimesh is slow to import, so only the files that need it do."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.shape import Shape, check_complete, check_count, open_text


def triangulate(polygons: Sequence[Sequence[int]] | np.ndarray) -> np.ndarray:
    from trimesh.geometry import triangulate_quads

    return triangulate_quads(polygons).reshape(-1, 3)


def read_rows(lines: Iterator[str], count: int, what: str, columns: int) -> np.ndarray:
    """The first `columns` numbers of the next `count` lines."""
    if not count:
        return np.empty((0, columns))
    rows = np.loadtxt(islice(lines, count), usecols=range(columns), ndmin=2)
    check_complete(len(rows), count, what)
    return rows


def read_faces(lines: Iterator[str], count: int, first: int = 0) -> np.ndarray:
    """Triangles from the next `count` lines, whose column `first` counts the corners after it."""
    rows = list(islice(lines, count))
    check_complete(len(rows), count, "faces")
    if not rows:
        return np.empty((0, 3), int)
    with suppress(ValueError):
        table = np.loadtxt(rows, np.int64, usecols=range(first, first + 4), ndmin=2)
        if (table[:, 0] == 3).all():
            return table[:, 1:]
    cells = (row.split()[first:] for row in rows)
    return triangulate([[int(face[1 + corner]) for corner in range(int(face[0]))] for face in cells])


def filled_lines(file: Iterable[str]) -> Iterator[str]:
    return (line for line in file if line.lstrip()[:1] not in "#")


def read_off(path: Path) -> Shape:
    """trimesh's own loader drops COFF colours, and accepts a file that ends among its faces."""
    with open_text(path) as file:
        lines = filled_lines(file)
        # Many ModelNet files glue the counts to the keyword: OFF490 518 0.
        header = re.match(r"\s*(?:ST)?(C?)(N?)OFF([\d\s]*)", next(lines, ""))
        if not header:
            raise BadInput("it does not start with OFF")
        vertices, faces = map(int, (header[3].split() or next(lines, "").split())[:2])
        check_count(vertices, "vertices")
        check_count(faces, "faces")
        rows = read_rows(lines, vertices, "vertices", 3 + 3 * len(header[1] + header[2]))
        return Shape(rows[:, :3], read_faces(lines, faces), rows[:, -3:] if header[1] else None)


def read_obj(path: Path) -> Shape:
    from trimesh.exchange.obj import load_obj

    with open_text(path) as file:
        text = "\n".join(_bare_geometry(file.read()))
    loaded = load_obj(io.StringIO(text), maintain_order=True)
    mesh = next(iter(loaded["geometry"].values()), {}) if "geometry" in loaded else loaded
    faces = triangulate(mesh["faces"]) if "faces" in mesh else None
    return Shape(mesh.get("vertices", np.empty((0, 3))), faces, mesh.get("vertex_colors"))


def _bare_geometry(text: str) -> Iterator[str]:
    """An OBJ's vertices and faces alone, with absolute indices.

    trimesh splits a mesh by material and texture seam, and counts negative indices from the file's end.
    """
    vertices = 0
    for kind, values in re.findall(r"(?m)^[ \t]*([vf])[ \t]([^#\n]*)", re.sub(r"/\S*|\\\n", " ", text)):
        vertices += kind == "v"
        if kind == "f" and "-" in values:
            values = " ".join(str(i if i > 0 else vertices + 1 + i) for i in map(int, values.split()))
        yield f"{kind} {values}"


def read_stl(path: Path) -> Shape:
    from trimesh.exchange.stl import load_stl

    with path.open("rb") as file:
        head = file.read(512)
        # A binary file's count has a zero byte, unless it is beyond 16 million.
        if len(head) >= 84 and (b"\0" in head[80:] or b"solid" not in head.lower()):
            announced = int.from_bytes(head[80:84], "little")
            check_count(announced, "triangles")
            check_complete((path.stat().st_size - 84) // 50, announced, "triangles")
            file.seek(0)
            loaded = load_stl(io.BytesIO(file.read(84 + 50 * announced)))
        else:
            text = head + file.read()
            if b"endsolid" not in text[-512:].lower():
                raise BadInput("it does not end with 'endsolid'; copy or export it again")
            loaded = load_stl(io.BytesIO(text))
    solids = loaded["geometry"].values() if "geometry" in loaded else [loaded]
    corners = np.concatenate([np.empty((0, 3)), *(solid["vertices"] for solid in solids)])
    return Shape(corners, np.arange(len(corners)).reshape(-1, 3))
