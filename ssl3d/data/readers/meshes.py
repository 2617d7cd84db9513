"""OFF, OBJ and STL meshes. trimesh would cut the polygons of the first two into fans, and drop colours."""

import io
import re
from array import array
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.polygons import with_polygons
from ssl3d.data.readers.shape import Shape, check_complete, check_count
from ssl3d.data.readers.text import parse_lists, parse_numbers, read_lines, read_words


def _unwrapped(lines: Iterator[str], count: int, width: int | None = None) -> Iterator[str]:
    """Yield `count` records on a line each. A face has no fixed `width`: it starts with its size."""
    for line in islice(lines, count):
        words = line.partition("#")[0].split()
        while len(words) < (width or 1 + int(words[0])) and (more := next(lines, "")):
            words += more.partition("#")[0].split()
        yield " ".join(words)


def read_off(path: Path) -> Shape:
    lines = read_lines(path)
    # Many ModelNet files glue the counts to the keyword: OFF490 518 0.
    if not (header := re.match(r"\s*(?:ST)?(C?)(N?)OFF([\d\s]*)(#|$)", next(lines, ""))):
        raise BadInput("it does not start with OFF")
    vertices, faces = map(
        int, next(_unwrapped(chain(filter(str.strip, [header[3]]), lines), 1, 2)).split()[:2]
    )
    check_count(max(vertices, faces), "vertices or faces")
    width, records = 3 + 3 * len(header[1] + header[2]), list(lines)
    if len(records) > vertices + faces:
        records = [*_unwrapped(lines := iter(records), vertices, width), *_unwrapped(lines, faces)]
    check_complete(len(records), vertices + faces, "vertices and faces")
    rows = parse_numbers(records[:vertices], range(width))
    colors, normals = rows[:, -3:] if header[1] else None, rows[:, 3:6] if header[2] else None
    return with_polygons(Shape(rows[:, :3], colors=colors, normals=normals), *parse_lists(records[vertices:]))


def read_obj(path: Path) -> Shape:
    points, colors, normals, corners, sizes = array("d"), array("d"), array("d"), array("q"), array("q")
    for kind, *words in (lines := read_words(path)):
        while words and words[-1].endswith("\\") and kind in ("v", "f"):
            words[-1:] = words[-1][:-1].split() + next(lines, [])
        if kind == "v":
            if len(words) < 3:
                raise BadInput(f"the vertex '{' '.join(words)[:40]}' lacks a coordinate")
            points.extend(map(float, words[:3]))
            colors.extend(map(float, words[3:6] if len(words) >= 6 else ()))
        elif kind == "vn":
            normals.extend(map(float, words[:3]))
        elif kind == "f":
            # Negative indices count back from the latest vertex.
            indices = (int(word.partition("/")[0]) for word in words)
            corners.extend(index - 1 if index >= 0 else len(points) // 3 + index for index in indices)
            sizes.append(len(words))
    extras: dict = {"colors": colors} if sizes else {"colors": colors, "normals": normals}
    whole = {
        name: np.reshape(values, (-1, 3)) for name, values in extras.items() if len(values) == len(points)
    }
    return with_polygons(Shape(np.reshape(points, (-1, 3)), **whole), corners, sizes)  # type: ignore[arg-type]


def read_stl(path: Path) -> Shape:
    from trimesh.exchange.stl import load_stl  # It is slow to import.

    with path.open("rb") as file:
        content = file.read(512)
        # A binary file's count has a zero byte, unless it is beyond 16 million.
        if len(content) >= 84 and (b"\0" in content[80:] or b"solid" not in content.lower()):
            check_count(announced := int.from_bytes(content[80:84], "little"), "triangles")
            check_complete((path.stat().st_size - 84) // 50, announced, "triangles")
            content = (content + file.read())[: 84 + 50 * announced]
        else:  # The normals go, since exporters write ones that are no numbers.
            content = re.sub(rb"(?i)facet\s+normal(\s+\S+){3}", b"", content + file.read()).replace(
                b"\r", b"\n"
            )
            if b"endsolid" not in content[-512:].lower():
                raise BadInput("it does not end with 'endsolid'; copy or export it again")
    loaded = load_stl(io.BytesIO(content))
    solids = loaded["geometry"].values() if "geometry" in loaded else [loaded]
    corners = np.concatenate([np.empty((0, 3)), *(solid["vertices"] for solid in solids)])
    return Shape(corners, np.arange(len(corners)).reshape(-1, 3))
