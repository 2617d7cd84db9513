"""The Point Cloud Library's PCD files."""

import io
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.columns import from_records
from ssl3d.data.readers.shape import Shape, check_complete, check_count


def read_pcd(path: Path) -> Shape:
    from pypcd4 import MetaData, PointCloud

    with path.open("rb") as file:
        lines = []
        for line in islice(file, 100):
            # pypcd4 accepts version 0.7 alone, although the older ones differ only in optional lines.
            if not line.startswith((b"VERSION", b"#")):
                lines.append(line.decode("ascii", "replace").strip())
            if line.startswith(b"DATA"):
                break
        else:
            raise BadInput("it has no PCD header that ends with a DATA line")
        metadata = MetaData.parse_header(lines)
        check_count(metadata.points, "points")
        if metadata.data == "ascii" and metadata.points:
            # In float64, since survey coordinates are often declared as float32.
            declared = metadata.build_dtype().descr
            wide = [(field[0], float if field[0] in ("x", "y", "z") else field[1]) for field in declared]
            records = np.loadtxt(file, wide, ndmin=1)
        else:
            content = io.BytesIO(metadata.compose_header().encode() + file.read())
            records = PointCloud.from_fileobj(io.BufferedReader(content)).pc_data
    check_complete(len(records), metadata.points, "points")
    shape = from_records(records)
    packed = [name for name in ("rgb", "rgba") if name in metadata.fields]
    return replace(shape, colors=PointCloud.decode_rgb(records[packed[0]].copy())) if packed else shape
