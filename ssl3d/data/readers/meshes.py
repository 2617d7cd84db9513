"""OFF, OBJ and STL meshes. trimesh is slow to import, so only the readers that need it import it."""

import io
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.checks import check_complete, check_count
from ssl3d.data.readers.columns import from_named
from ssl3d.data.readers.text import list_sizes, parse_records, read_records, take_lists
from ssl3d.data.shapes.polygons import with_polygons
from ssl3d.data.shapes.shape import Shape


def read_off(path: Path) -> Shape:
    """Read an OFF file without trimesh, which would drop its colours and fan its concave polygons."""
    # Many ModelNet files glue the counts to the keyword: OFF490 518 0.
    if not (header := re.match(r"(?:ST)?(C?)(N?)OFF\s*(\d+)\s(\d+).*\n?", text := read_records(path))):
        raise BadInput("it does not start with OFF and its numbers of vertices and faces")
    vertices, faces = int(header[3]), int(header[4])
    check_count(max(vertices, faces), "vertices or faces")
    if not vertices:
        raise BadInput("it holds no points")
    names = ["x", "y", "z", *["nx", "ny", "nz"] * len(header[2]), *["r", "g", "b"] * len(header[1])]
    numbers, bounds = parse_records(text[header.end() :])
    places, bounds = _find_records(bounds, len(names), vertices, "vertices")
    shape = from_named(names, [numbers[places + column] for column in range(len(names))])
    places, _ = _find_records(bounds, 1 + list_sizes(numbers, bounds[:-1]), faces, "faces")
    return with_polygons(shape, *take_lists(numbers, places))


def _find_records(
    bounds: np.ndarray, sizes: np.ndarray | int, count: int, what: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return where `count` records of an OFF file start, and the bounds of the lines after them.

    A record that starts on line i has `sizes[i]` numbers. It may run over several lines, and spare numbers
    on its last line, such as a face's colour, are passed over.
    """
    ends, is_first, continued = bounds[:-1] + sizes, np.ones(len(bounds), bool), 0
    for line in np.flatnonzero(ends > bounds[1:]):
        if line - continued >= count:
            break
        if is_first[line]:
            following = bounds.searchsorted(ends[line])
            is_first[line + 1 : following] = False
            continued += following - line - 1
    lines = np.flatnonzero(is_first)[: count + 1]
    check_complete(len(lines) - 1, count, what)
    return bounds[lines[:-1]], bounds[lines[-1] :]


def read_obj(path: Path) -> Shape:
    from trimesh.exchange.obj import load_obj

    text = "\n".join(_bare_geometry(read_records(path)))
    if re.search(r"\nf.* (-|0+\b)", text):
        raise BadInput("a face names a vertex that does not exist")
    loaded = load_obj(io.StringIO(text), maintain_order=True)
    parts = list(loaded["geometry"].values()) if "geometry" in loaded else [loaded]
    if not parts or (points := parts[0]["vertices"]).shape[1] < 3:
        raise BadInput("it holds no points, or a vertex lacks a coordinate")
    normals = parts[0].get("vertex_normals", ())
    normals = normals if np.shape(normals) == points.shape else None
    shape = Shape(points, colors=parts[0].get("vertex_colors"), normals=normals)
    if not (faces := [part["faces"] for part in parts if "faces" in part]):
        return shape
    sizes = np.concatenate([np.full(*group.shape) for group in faces])
    return with_polygons(shape, np.concatenate(faces, axis=None), sizes)


def _bare_geometry(text: str) -> Iterator[str]:
    """Yield an OBJ's vertices and faces alone, with absolute indices, and a material for each size of face.

    trimesh splits a mesh at texture seams, counts negative indices from the file's end, and keeps polygons
    only where those of a material are of one size.
    """
    vertices, size, wanted = 0, 0, "v|f" if "\nf " in text else "vn?|f"
    for kind, values in re.findall(rf"(?m)^({wanted}) (.*)", re.sub(r"/\S*", "", text.replace("\\\n", " "))):
        vertices += kind == "v"
        if kind == "f" and "-" in values:
            values = " ".join(str(i if i >= 0 else vertices + 1 + i) for i in map(int, values.split()))
        if kind == "f" and size != (size := len(values.split())):
            yield f"usemtl {size}"
        yield f"{kind} {values}"


def read_stl(path: Path) -> Shape:
    from trimesh.exchange.stl import load_stl

    with path.open("rb") as file:
        content = file.read(512)
        # A binary file's count has a zero byte, unless it is beyond 16 million.
        if len(content) >= 84 and (b"\0" in content[80:] or b"solid" not in content.lower()):
            check_count(announced := int.from_bytes(content[80:84], "little"), "triangles")
            check_complete((path.stat().st_size - 84) // 50, announced, "triangles")
            content = (content + file.read())[: 84 + 50 * announced]
        else:  # Without their keyword trimesh passes over the normals, which are not always numbers.
            content = re.sub(rb"(?i)normal", b"", content + file.read()).replace(b"\r", b"\n")
            if b"endsolid" not in content[-512:].lower():
                raise BadInput("it does not end with 'endsolid'; copy or export it again")
    loaded = load_stl(io.BytesIO(content))
    solids = loaded["geometry"].values() if "geometry" in loaded else [loaded]
    corners = np.concatenate([np.empty((0, 3)), *(solid["vertices"] for solid in solids)])
    return Shape(corners, np.arange(len(corners)).reshape(-1, 3))
