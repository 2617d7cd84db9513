"""PLY clouds and meshes."""

import io
import re
import shutil
import tempfile
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from plyfile import PlyData, PlyElementParseError

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.columns import find_roles, from_records, from_roles
from ssl3d.data.readers.meshes import filled_lines, read_faces, read_rows, triangulate
from ssl3d.data.readers.shape import Shape, check_count

_CORNERS = ("vertex_indices", "vertex_index")
_TRIANGLES = {"face": {**dict.fromkeys(_CORNERS, 3), "texcoord": 6}}


class Element(NamedTuple):
    rows: int
    properties: list[str]


def read_header(path: Path) -> tuple[bytes, dict[str, Element]]:
    """Read ahead of plyfile, which allocates whatever a header claims."""
    with path.open("rb") as file:
        header = re.match(rb"(?s)(\xef\xbb\xbf)?ply.*?[\r\n]end_header[ \t]*(\r\n|\n|\r)", file.read(2**16))
    if not header:
        raise BadInput("it has no PLY header, from 'ply' to 'end_header'")
    elements: dict[str, Element] = {}
    for words in map(str.split, header[0].decode("ascii", "replace").splitlines()):
        if words[:1] == ["element"]:
            element = elements[words[1]] = Element(int(words[2]), [])
            check_count(element.rows, f"{words[1]} elements")
        elif words[:1] == ["property"]:
            element.properties.append(words[-1])
    if "vertex" not in elements:
        raise BadInput("it holds no points")
    return header[0], elements


def read_ply(path: Path) -> Shape:
    header, elements = read_header(path)
    with path.open("rb") as file:
        if re.search(rb"[\r\n]format\s+ascii", header):
            file.seek(len(header))
            return _read_text(io.TextIOWrapper(file, "ascii", "replace"), elements)
        if header.isascii():
            return _read_binary(file)
        # plyfile refuses accents in comments, and is quick only on real files.
        with tempfile.TemporaryFile() as copy:
            copy.write(file.read(len(header)).decode("ascii", "ignore").encode())
            shutil.copyfileobj(file, copy)
            return _read_binary(copy)


def _read_binary(file: IO[bytes]) -> Shape:
    try:
        file.seek(0)
        ply = PlyData.read(file, known_list_len=_TRIANGLES)  # maps the file, if all faces are triangles
    except PlyElementParseError:
        file.seek(0)
        ply = PlyData.read(file)
    shape = from_records(np.asarray(ply["vertex"].data))
    if "face" not in ply or not ply["face"].count:
        return shape
    faces = ply["face"][next(name for name in _CORNERS if name in ply["face"])]
    return replace(
        shape, triangles=np.array(faces, np.int64) if faces.ndim == 2 else triangulate(list(faces))
    )


def _read_text(file: IO[str], elements: dict[str, Element]) -> Shape:
    """plyfile parses text value by value, and rounds survey coordinates to the declared float32."""
    lines, triangles = filled_lines(file), None
    for name, (rows, properties) in elements.items():
        if name == "vertex":
            table = read_rows(lines, rows, "vertices", len(properties))
            shape = from_roles({role: table[:, column] for role, column in find_roles(properties).items()})
        elif name == "face" and rows:
            triangles = read_faces(lines, rows, min(map(properties.index, set(properties) & set(_CORNERS))))
        else:
            list(islice(lines, rows))
    return replace(shape, triangles=triangles)
