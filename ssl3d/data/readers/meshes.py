"""OFF, OBJ and STL meshes. trimesh is slow to import, so only the files that need it do."""

import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.ply import Element, parse_text
from ssl3d.data.readers.polygons import with_polygons
from ssl3d.data.readers.shape import Shape, check_complete, check_count
from ssl3d.data.readers.text import read_records


def read_off(path: Path) -> Shape:
    """OFF is text PLY under another header. trimesh would drop its colours, and fan its polygons."""
    # Many ModelNet files glue the counts to the keyword: OFF490 518 0.
    if not (header := re.match(r"(?:ST)?(C?)(N?)OFF\s*(\d+)\s(\d+).*\n?", text := read_records(path))):
        raise BadInput("it does not start with OFF and its numbers of vertices and faces")
    vertices, faces = int(header[3]), int(header[4])
    check_count(max(vertices, faces), "vertices or faces")
    names = ["x", "y", "z", *["nx", "ny", "nz"] * len(header[2]), *["r", "g", "b"] * len(header[1])]
    elements = {
        "vertex": Element(vertices, names, [["double"] for _ in names]),
        "face": Element(faces, ["vertex_indices"], [["int", "int"]]),
    }
    lines = map(str.split, text[header.end() :].splitlines())
    return parse_text(elements, "\n".join([*_rows(lines, vertices, len(names)), *_rows(lines, faces)]))


def _rows(lines: Iterator[list[str]], count: int, width: int | None = None) -> Iterator[str]:
    """Yield `count` records, each on one line and without spare values. A face starts with its size."""
    for words in islice(lines, count):
        while len(words) < (size := width or 1 + int(words[0])) and (more := next(lines, None)):
            words += more
        yield " ".join(words[:size])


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
    from trimesh.exchange.stl import load_stl  # It is slow to import.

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
