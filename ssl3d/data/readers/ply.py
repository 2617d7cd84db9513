"""PLY clouds, meshes and Gaussian splats."""

import io
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from plyfile import PlyData, PlyProperty

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.checks import check_complete, check_count
from ssl3d.data.readers.columns import from_named
from ssl3d.data.readers.text import list_sizes, parse_records, read_records, take_lists
from ssl3d.data.shapes.polygons import with_polygons, with_strips
from ssl3d.data.shapes.shape import Shape

_CORNERS = ("vertex_indices", "vertex_index")
_LIST_LENGTHS = {**dict.fromkeys(_CORNERS, 3), "texcoord": 6}
"""A triangle's lists have these lengths. With them, plyfile maps all faces instead of reading each."""
_WIDE_INTEGERS = {"int64": "i8", "long": "i8", "uint64": "u8", "ulong": "u8"}
_SURFACES = {"face": with_polygons, "tristrips": with_strips}


class Element(NamedTuple):
    rows: int
    names: list[str]
    types: list[list[str]]
    """A plain property has one type. A list has two, for its length and for its values."""


Property = np.ndarray | tuple[np.ndarray, np.ndarray]
"""A property is a column (N,), or the values of its lists, one list after another, and the lists' sizes."""


class _Mended(io.BufferedReader):
    """This open file gives `header` first, and then its own bytes from where it stands."""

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
    elements = {name: element for name, element in elements.items() if element.rows}
    if "vertex" not in elements:
        raise BadInput("it holds no points")
    if encoding == "ascii":
        properties = _read_text(path, start, elements)
    else:
        properties = _read_binary(path, start, elements, encoding)
    columns = [np.array("") if isinstance(each, tuple) else each for each in properties["vertex"]]
    shape = from_named(elements["vertex"].names, columns)
    if not (name := next(filter(elements.get, _SURFACES), "")):
        return shape
    faces = dict(zip(elements[name].names, properties[name], strict=True))
    if not isinstance(corners := faces.get("vertex_indices", faces.get("vertex_index")), tuple):
        raise BadInput("its faces have no list named vertex_indices")
    if "red" in faces and shape.colors is None:
        shape = shape.noting("the faces' colours were left out")
    return _SURFACES[name](shape, *corners)


def _read_text(path: Path, start: int, elements: dict[str, Element]) -> dict[str, list[Property]]:
    """Return each element's properties. plyfile would parse text value by value, ten times more slowly."""
    numbers, bounds = parse_records(read_records(path, start))
    properties: dict[str, list[Property]] = {}
    for name, (rows, fields, types) in elements.items():
        if properties.keys() >= elements.keys() & {"vertex", *_SURFACES}:
            break
        check_complete(min(len(bounds) - 1, rows), rows, "rows")
        places = [bounds[:rows]]
        for kinds in types:
            places.append(places[-1] + 1 + (list_sizes(numbers, places[-1]) if len(kinds) == 2 else 0))
        if len(wrong := np.flatnonzero(places.pop() != bounds[1 : rows + 1])):
            raise BadInput(f"{name} row {wrong[0]}: expected end-of-line just after the header's properties")
        properties[name], bounds = [], bounds[rows:]
        for field, kinds, own in zip(fields, types, places, strict=True):
            precision = "f4" if field in ("rgb", "rgba") and "float" in kinds[0] else "f8"  # A packed colour.
            values = take_lists(numbers, own) if len(kinds) == 2 else numbers[own].astype(precision)
            properties[name].append(values)
    return properties


def _read_binary(
    path: Path, start: int, elements: dict[str, Element], encoding: str
) -> dict[str, list[Property]]:
    """Return each element's properties. plyfile gets a mended header, in which they are p0, p1 and so on.

    It refuses accents, mixed line ends, repeated names and 64-bit integers, which pass as doubles here.
    """
    header, spare, in_lists = f"ply\nformat {encoding} 1.0\n", path.stat().st_size - start, 0
    lengths: dict[str, dict[str, int]] = {name: {} for name in elements}
    for name, (rows, fields, types) in elements.items():
        header += f"element {name} {rows}\n"
        for place, (field, kinds) in enumerate(zip(fields, types, strict=True)):
            known = [*kinds[:-1], "double" if kinds[-1] in _WIDE_INTEGERS else kinds[-1]]
            header += f"property {'list ' * (len(kinds) - 1)}{' '.join(known)} p{place}\n"
            length = lengths[name][f"p{place}"] = _LIST_LENGTHS.get(field, 0)
            sizes = [np.dtype(PlyProperty("p", kind).val_dtype).itemsize for kind in known]
            spare, in_lists = spare - rows * sizes[0], in_lists + rows * sum(sizes[1:]) * length
    if spare < 0:
        raise BadInput("it is shorter than its header announces; copy or export it again")
    with _Mended(io.FileIO(path)) as file:
        file.seek(start)
        file.header = io.BytesIO(f"{header}end_header\n".encode("ascii", "replace"))
        # The file's size tells whether all faces are triangles.
        ply = PlyData.read(file, known_list_len=lengths if spare == in_lists else {})

    def typed(values: np.ndarray, kinds: list[str]) -> Property:
        if len(kinds) == 1:
            wide = _WIDE_INTEGERS.get(kinds[0])
            return values.view(ply.byte_order + wide) if wide else values
        if values.ndim == 2:
            joined, sizes = values.ravel(), np.full(*values.shape)
        else:
            joined, sizes = np.concatenate(values, dtype=values[0].dtype), np.fromiter(map(len, values), int)
        return np.asarray(typed(joined, kinds[1:])), sizes

    return {
        name: [typed(np.asarray(ply[name][f"p{place}"]), kinds) for place, kinds in enumerate(element.types)]
        for name, element in elements.items()
    }
