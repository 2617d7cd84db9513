"""PLY clouds, meshes and Gaussian splats."""

import io
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from plyfile import PlyData, PlyProperty

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.columns import from_named
from ssl3d.data.readers.polygons import with_polygons, with_strips
from ssl3d.data.readers.shape import Shape, check_count

_CORNERS = ("vertex_indices", "vertex_index")
_LIST_LENGTHS = {**dict.fromkeys(_CORNERS, 3), "texcoord": 6}
"""Those of a triangle's lists. Knowing them, plyfile maps the faces instead of reading them one by one."""
_WIDE_INTEGERS = {"int64": "i8", "long": "i8", "uint64": "u8", "ulong": "u8"}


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
    if "vertex" not in elements:
        raise BadInput("it holds no points")
    return encoding[1].decode(), elements, header.end()


def _load(path: Path, encoding: str, elements: dict[str, Element], start: int) -> PlyData:
    """Give plyfile a mended header, in which the properties are p0, p1 and so on.

    It refuses accents, mixed line ends, repeated names and 64-bit integers, which pass as doubles here. In
    text it would round survey coordinates to the declared float32.
    """
    lines, lengths = ["ply", f"format {encoding} 1.0"], defaultdict[str, dict[str, int]](dict)
    spare, in_lists, is_text = path.stat().st_size - start, 0, encoding == "ascii"
    for name, (rows, fields, types) in elements.items():
        lines.append(f"element {name} {rows}")
        for place, (field, (*count, kind)) in enumerate(zip(fields, types, strict=True)):
            kind = "double" if kind in _WIDE_INTEGERS or (is_text and field not in ("rgb", "rgba")) else kind
            lines.append(" ".join(["property", *["list"] * len(count), *count, kind, f"p{place}"]))
            sizes = [np.dtype(PlyProperty("p", each).val_dtype).itemsize for each in (*count, kind)]
            spare -= rows * (1 if is_text else sizes[0])
            lengths[name][f"p{place}"] = _LIST_LENGTHS.get(field, 0)
            in_lists += rows * sum(sizes[1:]) * _LIST_LENGTHS.get(field, 0)
    if spare < 0:
        raise BadInput("it is shorter than its header announces; copy or export it again")
    header = "\n".join([*lines, "end_header\n"])
    with _Mended(io.FileIO(path)) as file:
        file.seek(start)
        file.header = io.BytesIO(b"" if is_text else header.encode("ascii", "replace"))
        if not is_text:  # The file's size tells whether all faces are triangles.
            return PlyData.read(file, known_list_len=lengths if spare == in_lists else {})
        filled = filter(str.strip, io.TextIOWrapper(file, "ascii", "replace"))
        return PlyData.read(SimpleNamespace(read=io.StringIO(header).read, readline=lambda: next(filled, "")))


def read_ply(path: Path) -> Shape:
    encoding, elements, start = read_header(path)
    ply = _load(path, encoding, elements, start)

    def typed(values: np.ndarray, name: str, place: int) -> np.ndarray:
        integer = encoding != "ascii" and _WIDE_INTEGERS.get(elements[name].types[place][-1])
        return values.view(ply.byte_order + integer) if integer else np.asarray(values)

    names = elements["vertex"].names
    shape = from_named(names, [typed(ply["vertex"][f"p{i}"], "vertex", i) for i in range(len(names))])
    for name in ("face", "tristrips"):
        if name not in elements or not elements[name].rows:
            continue
        if not (places := [i for i, field in enumerate(elements[name].names) if field in _CORNERS]):
            raise BadInput("its faces have no list named vertex_indices")
        if "red" in elements[name].names and shape.colors is None:
            shape = replace(shape, notes=(*shape.notes, "the faces' colours were left out"))
        if (lists := ply[name][f"p{places[0]}"]).ndim == 2:
            corners, sizes = lists.ravel(), np.full(len(lists), 3)
        else:
            corners, sizes = np.concatenate(lists, dtype=lists[0].dtype), np.fromiter(map(len, lists), int)
        return (with_polygons if name == "face" else with_strips)(
            shape, typed(corners, name, places[0]), sizes
        )
    return shape
