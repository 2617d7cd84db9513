"""LAS, LAZ and E57 scans."""

import struct
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.checks import check_complete, check_count
from ssl3d.data.readers.columns import from_named
from ssl3d.data.shapes.shape import Shape

_HUES = ("red", "green", "blue")
_LAS_FIELDS = {"intensity": "u2", "classification": "u1", "withheld": "?", **dict.fromkeys(_HUES, "u2")}
_E57_FIELDS = ("cartesianX", "cartesianY", "cartesianZ", "colorRed", "colorGreen", "colorBlue", "intensity")


def read_las(path: Path) -> Shape:
    """Read a LAS or LAZ file in chunks, and hold only the fields that are kept: 34 bytes a point."""
    import laspy

    _check_las_counts(path)
    with laspy.open(path, read_evlrs=False, laz_backend=laspy.LazBackend.Lazrs) as file:
        check_count(count := file.header.point_count, "points")
        present = set(file.header.point_format.dimension_names)
        points, done = np.empty((count, 3)), 0
        columns = {name: np.zeros(count, kind) for name, kind in _LAS_FIELDS.items()}
        for chunk in file.chunk_iterator(2**18):
            rows, done = slice(done, done + len(chunk)), done + len(chunk)
            points[rows] = np.stack([chunk.x, chunk.y, chunk.z], 1)
            for name in present & columns.keys():
                columns[name][rows] = chunk[name]
    check_complete(done, count, "points")
    points[columns["withheld"]] = np.nan
    # The format has room for every field, and writers leave zeros in those that they do not know.
    colors = np.stack([columns.pop(hue) for hue in _HUES], 1)
    colors = (colors >> 8 if colors.max(initial=0) > 255 else colors).astype(np.uint8)
    fields: dict = {"colors": colors, "intensity": columns["intensity"], "parts": columns["classification"]}
    shape = Shape(points, **{name: values for name, values in fields.items() if values.any()})
    return shape.leaving_out("these fields", file.header.point_format.extra_dimension_names)


def _check_las_counts(path: Path) -> None:
    """Refuse counts that cannot fit the file. laspy would trust them, and lazrs would abort the process."""
    content = np.memmap(path, mode="r").data
    start, records, point_format = struct.unpack_from("<IIB", content, 96)
    table = struct.unpack_from("<q", content, start)[0] if point_format & 0x80 and start < len(content) else 0
    chunks = struct.unpack_from("<I", content, table + 4)[0] if 0 < table < len(content) else 0
    if not 54 * records <= start <= len(content) or chunks > len(content):
        raise BadInput("its header does not fit its size; copy or export it again")


def read_e57(path: Path) -> Shape:
    """Return all of the file's scans as one cloud, each at its pose."""
    import pye57

    class WideColors(pye57.E57):
        """This reads colours as floats, since pye57's own byte buffers fail on 16-bit colours."""

        def make_buffer(self, name: str, capacity: int, **options: bool) -> tuple[np.ndarray, Any]:
            if not name.startswith("color"):
                return super().make_buffer(name, capacity, **options)
            values = np.empty(capacity, "f")
            return values, pye57.libe57.SourceDestBuffer(self.image_file, name, values, capacity, True, True)

    with WideColors(str(path)) as file:
        counts = {index: file.get_header(index).point_count for index in range(file.scan_count)}
        check_count(total := sum(counts.values()), "points")
        if not total:
            raise BadInput("it holds no points")
        wanted = {"intensity": True, "colors": True, "ignore_missing_fields": True}
        scans = [file.read_scan(index, **wanted) for index, count in counts.items() if count]
    names = [name for name in _E57_FIELDS if all(name in scan for scan in scans)]
    shape = from_named(names, [np.concatenate([scan.pop(name) for scan in scans]) for name in names])
    partial = (name for name in _E57_FIELDS if any(name in scan for scan in scans))
    shape = shape.leaving_out("fields that only some scans have", partial)
    return replace(shape, dropped=total - len(shape.points))
