"""PLY clouds, meshes and Gaussian splats."""

import io
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from plyfile import PlyData, PlyListProperty, PlyProperty

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.columns import from_named
from ssl3d.data.readers.polygons import with_polygons
from ssl3d.data.readers.shape import Shape, check_count

_LIST_LENGTHS = {"vertex_indices": 3, "vertex_index": 3, "texcoord": 6}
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


def read_ply(path: Path) -> Shape:
    encoding, elements, start = read_header(path)
    # plyfile gets a mended header. It refuses accents, mixed line ends, repeated names and 64-bit integers,
    # and it would round survey coordinates in text to the declared float32.
    lines, lengths, least = ["ply", f"format {encoding} 1.0"], dict[str, dict[str, int]](), 0
    for name, element in elements.items():
        lines.append(f"element {name} {element.rows}")
        for place, (field, (*count, kind)) in enumerate(zip(element.names, element.types, strict=True)):
            wide = kind in _WIDE_INTEGERS or (encoding == "ascii" and field not in ("rgb", "rgba"))
            typed = PlyProperty(f"p{place}", "double" if wide else kind)
            size = np.dtype(typed.val_dtype).itemsize
            if count:
                typed = PlyListProperty(typed.name, count[0], typed.val_dtype)
                lengths.setdefault(name, {})[typed.name] = length = _LIST_LENGTHS.get(field, 0)
                size = np.dtype(typed.len_dtype).itemsize + size * length
            lines.append(str(typed))
            least += element.rows * (2 if encoding == "ascii" else size)
    if (spare := path.stat().st_size - start - least) < -1 and "tristrips" not in elements:
        raise BadInput("it is shorter than its header announces; copy or export it again")
    with _Mended(io.FileIO(path)) as file:
        file.seek(start)
        file.header = io.BytesIO("\n".join([*lines, "end_header\n"]).encode("ascii", "replace"))
        if encoding == "ascii":
            rows = filter(str.strip, io.TextIOWrapper(file, "ascii", "replace"))
            text = io.StringIO(file.header.read().decode())
            ply = PlyData.read(SimpleNamespace(read=text.read, readline=lambda: next(rows, "")))
        else:  # With fewer bytes to spare than a corner takes, every face is a triangle.
            ply = PlyData.read(file, known_list_len=lengths if 0 <= spare < 3 else {})

    def column(name: str, place: int) -> np.ndarray:
        values, kind = np.asarray(ply[name][f"p{place}"]), elements[name].types[place][-1]
        if kind not in _WIDE_INTEGERS or encoding == "ascii":
            return values
        as_integers = np.frompyfunc(lambda row: row.view(ply.byte_order + _WIDE_INTEGERS[kind]), 1, 1)
        return (
            as_integers(values)
            if values.dtype == object
            else values.view(ply.byte_order + _WIDE_INTEGERS[kind])
        )

    names = elements["vertex"].names
    shape = from_named(names, [column("vertex", place) for place in range(len(names))])
    for name in ("face", "tristrips"):
        if name in elements and elements[name].rows:
            lists = [
                place for place, field in enumerate(elements[name].names) if _LIST_LENGTHS.get(field) == 3
            ]
            if not lists:
                raise BadInput("its faces have no list named vertex_indices")
            if "red" in elements[name].names and shape.colors is None:
                shape = replace(shape, notes=(*shape.notes, "the faces' colours were left out"))
            return with_polygons(shape, *_polygons(column(name, lists[0]), name == "tristrips"))
    return shape


def _polygons(lists: np.ndarray, strips: bool) -> tuple[np.ndarray, np.ndarray]:
    if not strips:
        flat = lists.ravel() if lists.ndim == 2 else np.concatenate(list(lists))
        return flat, np.full(len(lists), 3) if lists.ndim == 2 else np.fromiter(map(len, lists), int)
    # A strip ends at -1, and every second triangle of it is wound the other way.
    indices = np.concatenate([[-1], *(np.append(strip, -1) for strip in lists)])
    places = np.arange(len(indices))
    even = ((places - np.maximum.accumulate(np.where(indices < 0, places, 0))) % 2 == 0)[:-2, None]
    triangles = np.lib.stride_tricks.sliding_window_view(indices, 3)
    real = (triangles >= 0).all(1) & (triangles != np.roll(triangles, 1, 1)).all(1)
    return np.where(even, triangles[:, ::-1], triangles)[real].ravel(), np.full(real.sum(), 3)
