"""PLY clouds, meshes and Gaussian splats.

plyfile gets a mended header, in which the properties are p0, p1 and so on. It refuses accents, mixed line
ends, repeated names and 64-bit integers, which pass as doubles here.
"""

import io
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from plyfile import PlyData, PlyProperty

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.columns import from_named
from ssl3d.data.readers.polygons import with_polygons, with_strips
from ssl3d.data.readers.shape import Shape, check_complete, check_count
from ssl3d.data.readers.text import read_records

_CORNERS = ("vertex_indices", "vertex_index")
_LIST_LENGTHS = {**dict.fromkeys(_CORNERS, 3), "texcoord": 6}
"""Those of a triangle's lists. Knowing them, plyfile maps the faces instead of reading them one by one."""
_WIDE_INTEGERS = {"int64": "i8", "long": "i8", "uint64": "u8", "ulong": "u8"}
_SURFACES = {"face": with_polygons, "tristrips": with_strips}


class Element(NamedTuple):
    rows: int
    names: list[str]
    types: list[list[str]]
    """Each property's type. A list has two: its length's and its values'."""


class _Mended(io.BufferedReader):
    """An open file, of which `read` gives another header first."""

    header: io.BytesIO

    def read(self, size: int | None = -1) -> bytes:
        return self.header.read(size) or super().read(size)


def read_header(path: Path) -> tuple[str, dict[str, Element], int]:
    """Return the encoding, the elements and the header's length."""
    with path.open("rb") as file:
        header = re.match(rb"(?si)(\xef\xbb\xbf)?ply.*?[\r\n]end_header[ \t]*(\r\n|\n|\r)", file.read(2**20))
    if not header or not (encoding := re.search(rb"[\r\n]format\s+(\w+)", header[0])):
        raise BadInput("it has no PLY header, from 'ply' to 'end_header'")
    elements: dict[str, Element] = {}
    for kind, *words in filter(None, map(str.split, header[0].decode("ascii", "replace").splitlines())):
        if kind == "element":
            element = elements[words[0]] = Element(int(words[1]), [], [])
            check_count(element.rows, f"{words[0]} elements")
        elif kind == "property" and elements:
            element.types.append(words[1:3] if words[0] == "list" else words[:1])
            element.names.append(" ".join(words[3:] if words[0] == "list" else words[1:]))
    return encoding[1].decode(), elements, header.end()


def read_ply(path: Path) -> Shape:
    encoding, elements, start = read_header(path)
    if encoding == "ascii":
        return parse_text(elements, read_records(path, start))
    spare, in_lists, lengths = path.stat().st_size - start, 0, {}
    for name, (rows, fields, types) in elements.items():
        lengths[name] = {f"p{i}": _LIST_LENGTHS.get(field, 0) for i, field in enumerate(fields)}
        for kinds, length in zip(types, lengths[name].values(), strict=True):
            sizes = [np.dtype(PlyProperty("p", _known(kind)).val_dtype).itemsize for kind in kinds]
            spare, in_lists = spare - rows * sizes[0], in_lists + rows * sum(sizes[1:]) * length
    if spare < 0:
        raise BadInput("it is shorter than its header announces; copy or export it again")
    with _Mended(io.FileIO(path)) as file:
        file.seek(start)
        # The file's size tells whether all faces are triangles.
        return _parse(file, encoding, elements, lengths if spare == in_lists else {})


def parse_text(elements: dict[str, Element], records: str) -> Shape:
    """Read doubles, since float32 would round survey coordinates. Only a packed colour keeps that type."""
    while elements and [*elements][-1] not in ("vertex", *_SURFACES):
        elements.popitem()
    announced = sum(element.rows for element in elements.values())
    check_complete(min(records.count("\n") + 1, announced), announced, "rows")
    for _, fields, types in elements.values():
        for field, kinds in zip(fields, types, strict=True):
            if len(kinds) == 2:
                kinds[:] = ["int", "int" if field in _CORNERS else "double"]
            elif not (field in ("rgb", "rgba") and "float" in kinds[0]):
                kinds[0] = "double"
    return _parse(_Mended(io.BytesIO(records.encode("ascii", "replace"))), "ascii", elements, {})


def _known(kind: str) -> str:
    return "double" if kind in _WIDE_INTEGERS else kind


def _parse(file: _Mended, encoding: str, elements: dict[str, Element], lengths: dict) -> Shape:
    elements = {name: element for name, element in elements.items() if element.rows}
    if "vertex" not in elements:
        raise BadInput("it holds no points")
    header = f"ply\nformat {encoding} 1.0\n"
    for name, (rows, _, types) in elements.items():
        header += f"element {name} {rows}\n"
        for place, (*count, kind) in enumerate(types):
            header += " ".join(["property", *["list"] * len(count), *count, _known(kind), f"p{place}\n"])
    file.header = io.BytesIO(f"{header}end_header\n".encode("ascii", "replace"))
    ply = PlyData.read(file, known_list_len=lengths)

    def typed(values: np.ndarray, kind: str) -> np.ndarray:
        return values.view(ply.byte_order + _WIDE_INTEGERS[kind]) if kind in _WIDE_INTEGERS else values

    _, fields, types = elements["vertex"]
    columns = [typed(np.asarray(ply["vertex"][f"p{i}"]), kinds[0]) for i, kinds in enumerate(types)]
    shape = from_named(fields, columns)
    if not (name := next(filter(elements.get, _SURFACES), "")):
        return shape
    rows, fields, types = elements[name]
    if not (places := [place for place, field in enumerate(fields) if field in _CORNERS]):
        raise BadInput("its faces have no list named vertex_indices")
    if "red" in fields and shape.colors is None:
        shape = replace(shape, notes=(*shape.notes, "the faces' colours were left out"))
    lists = ply[name][f"p{places[0]}"]
    corners = lists.ravel() if lists.ndim == 2 else np.concatenate(lists, dtype=lists[0].dtype)
    sizes = np.full(rows, 3) if lists.ndim == 2 else np.fromiter(map(len, lists), int)
    return _SURFACES[name](shape, typed(corners, types[places[0]][-1]), sizes)
