"""PLY clouds, meshes and Gaussian splats."""

import io
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from plyfile import PlyData, PlyProperty

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.columns import from_named
from ssl3d.data.readers.polygons import with_polygons, with_strips
from ssl3d.data.readers.shape import Shape, check_complete, check_count
from ssl3d.data.readers.text import parse_lists, parse_numbers, read_lines

_CORNERS = ("vertex_indices", "vertex_index")
_LIST_LENGTHS = {**dict.fromkeys(_CORNERS, 3), "texcoord": 6}
"""Those of a triangle's lists. Knowing them, plyfile maps the faces instead of reading them one by one."""
_WIDE_INTEGERS = {"int64": "i8", "long": "i8", "uint64": "u8", "ulong": "u8"}
_SURFACES: dict[str, Callable[..., Shape]] = {"face": with_polygons, "tristrips": with_strips}
Content = tuple[str, list[np.ndarray]]
"""An element's name, with the vertices' columns, or with the faces' corners and their sizes."""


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
    if "vertex" not in elements or not elements["vertex"].rows:
        raise BadInput("it holds no points")
    return encoding[1].decode(), elements, header.end()


def _read_binary(path: Path, elements: dict[str, Element], start: int, encoding: str) -> Iterator[Content]:
    """Give plyfile a mended header, in which the properties are p0, p1 and so on.

    It refuses accents, mixed line ends, repeated names and 64-bit integers, which pass as doubles here.
    """
    lines, lengths = ["ply", f"format {encoding} 1.0"], defaultdict[str, dict[str, int]](dict)
    spare, in_lists = path.stat().st_size - start, 0
    for name, (rows, fields, types) in elements.items():
        lines.append(f"element {name} {rows}")
        for place, (field, (*count, kind)) in enumerate(zip(fields, types, strict=True)):
            kind = "double" if kind in _WIDE_INTEGERS else kind
            lines.append(" ".join(["property", *["list"] * len(count), *count, kind, f"p{place}"]))
            sizes = [np.dtype(PlyProperty("p", each).val_dtype).itemsize for each in (*count, kind)]
            spare -= rows * sizes[0]
            lengths[name][f"p{place}"] = _LIST_LENGTHS.get(field, 0)
            in_lists += rows * sum(sizes[1:]) * _LIST_LENGTHS.get(field, 0)
    if spare < 0:
        raise BadInput("it is shorter than its header announces; copy or export it again")
    with _Mended(io.FileIO(path)) as file:
        file.seek(start)
        file.header = io.BytesIO("\n".join([*lines, "end_header\n"]).encode("ascii", "replace"))
        # The file's size tells whether all faces are triangles.
        ply = PlyData.read(file, known_list_len=lengths if spare == in_lists else {})

    def typed(values: np.ndarray, kind: str) -> np.ndarray:
        return values.view(ply.byte_order + _WIDE_INTEGERS[kind]) if kind in _WIDE_INTEGERS else values

    for name, (rows, fields, types) in elements.items():
        if name == "vertex":
            yield name, [typed(np.asarray(ply[name][f"p{i}"]), kind[-1]) for i, kind in enumerate(types)]
        elif name in _SURFACES and rows:
            lists = ply[name][f"p{(place := _corner_list(fields))}"]
            corners = lists.ravel() if lists.ndim == 2 else np.concatenate(lists, dtype=lists[0].dtype)
            counts = np.full(rows, 3) if lists.ndim == 2 else np.fromiter(map(len, lists), int)
            yield name, [typed(corners, types[place][-1]), counts]


def _read_text(path: Path, elements: dict[str, Element], start: int) -> Iterator[Content]:
    """NumPy splits each element as a table. plyfile would parse it value by value, many times slower."""
    lines = read_lines(path, start)
    for name, (rows, fields, types) in elements.items():
        own = islice(lines, rows)
        if name not in ("vertex", *_SURFACES) or not rows:
            deque(own, 0)
            continue
        # The first row tells where each property starts, since a list takes its length and its values.
        words, places = (first := next(own, "")).split(), [0]
        for kind in types:
            places.append(places[-1] + 1 + (int(words[places[-1]]) if len(kind) == 2 else 0))
        if name != "vertex":
            check_complete(len(faces := [first, *own] if first else []), rows, "faces")
            yield name, list(parse_lists(faces, places[_corner_list(fields)]))
            continue
        # Lists may differ in length, so what follows the last is counted from the row's end.
        last = max((i for i, kind in enumerate(types) if len(kind) == 2), default=len(types))
        wanted = [place - places[-1] * (i > last) for i, place in enumerate(places[:-1])]
        check_complete(len(table := parse_numbers(chain([first], own), wanted)), rows, "vertices")
        if any(np.ptp(table[:, i]) for i, kind in enumerate(types[:last]) if len(kind) == 2):
            raise BadInput("its vertices have several lists of varying length; save it as binary PLY")
        # A packed colour is the bits of a float32.
        bits = [i for i, kind in enumerate(types) if fields[i] in ("rgb", "rgba") and "float" in kind[0]]
        yield name, [column.astype("f4") if i in bits else column for i, column in enumerate(table.T)]


def _corner_list(fields: list[str]) -> int:
    if not (places := [place for place, field in enumerate(fields) if field in _CORNERS]):
        raise BadInput("its faces have no list named vertex_indices")
    return places[0]


def read_ply(path: Path) -> Shape:
    encoding, elements, start = read_header(path)
    read = _read_text if encoding == "ascii" else partial(_read_binary, encoding=encoding)
    content = dict(read(path, elements, start))
    shape = from_named(elements["vertex"].names, content["vertex"])
    for name, with_surface in _SURFACES.items():
        if name in content:
            if "red" in elements[name].names and shape.colors is None:
                shape = replace(shape, notes=(*shape.notes, "the faces' colours were left out"))
            return with_surface(shape, *content[name])
    return shape
