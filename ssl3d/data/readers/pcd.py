"""The Point Cloud Library's PCD files."""

import io
from itertools import islice
from pathlib import Path

import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.columns import from_named
from ssl3d.data.readers.shape import Shape, check_complete, check_count


def read_pcd(path: Path) -> Shape:
    """pypcd4 gets a mended header: it knows neither old versions nor field names with brackets."""
    from pypcd4 import MetaData, PointCloud

    header: dict[str, list[str]] = {}
    with path.open("rb") as file:
        for line in islice(iter(lambda: file.readline(2**16), b""), 100):
            key, *words = line.decode("utf-8-sig", "replace").split() or [""]
            header[key] = words
            if key == "DATA":
                break
        if not all(header.get(key) for key in ("FIELDS", "SIZE", "TYPE", "DATA")):
            raise BadInput("it has no PCD header with the lines FIELDS, SIZE, TYPE and DATA")
        fields, text = header["FIELDS"], header["DATA"] == ["ascii"]
        counts = [int(count) for count in header.get("COUNT", ["1"] * len(fields))]
        if {len(counts), len(header["SIZE"]), len(header["TYPE"])} != {len(fields)} or sum(counts) > 10_000:
            raise BadInput("the FIELDS, SIZE, TYPE and COUNT of its header do not fit each other")
        size = header.get("POINTS") or header["WIDTH"] + header.get("HEIGHT", [])
        check_count(points := int(np.prod([int(each) for each in size], dtype=object)), "points")
        names = np.repeat(np.where(np.equal(counts, 1), fields, "_"), counts).tolist()
        if text:  # It is a table. The declared float32 would round survey coordinates.
            columns = list(np.loadtxt(io.TextIOWrapper(file, "ascii"), ndmin=2).T)
        else:
            mended: dict = {key.lower(): header[key] for key in ("SIZE", "TYPE")} | {
                "data": header["DATA"][0]
            }
            mended |= {"fields": [f"f{i}" for i in range(len(fields))], "count": counts}
            metadata = MetaData.model_validate(mended | {"points": points, "width": points})
            content = io.BytesIO(metadata.compose_header().encode() + file.read())
            records = PointCloud.from_fileobj(io.BufferedReader(content)).pc_data
            columns = [records[name] for name in records.dtype.names or ()]
    check_complete(len(columns[0]), points, "points")
    # In text, a colour of type F is the float with its bits, except from PCL, which writes an opaque integer.
    for place in (names.index(name) for name in ("rgb", "rgba") if text and name in names):
        if header["TYPE"][fields.index(names[place])] == "F" and not (columns[place] >= 0xFF000000).all():
            columns[place] = columns[place].astype(np.float32)
    return from_named(names, columns)
