"""The Point Cloud Library's PCD files."""

import io
import re
from pathlib import Path

import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.checks import check_complete, check_count
from ssl3d.data.readers.columns import from_named
from ssl3d.data.readers.text import read_records
from ssl3d.data.shapes.shape import Shape


def read_pcd(path: Path) -> Shape:
    """Read a PCD file. pypcd4 gets a mended header, since it refuses old versions and brackets in names."""
    from pypcd4 import MetaData, PointCloud

    with path.open("rb") as file:
        # Binary data may start with a line feed, so CR LF ends the header only where it ends other lines.
        end = re.search(rb"(\r\n|\r|\n)[ \t]*DATA[ \t]+\w+[ \t]*(\1|\r?\n)", top := file.read(2**20))
    top = top[: end.end() if end else 0]
    lines = filter(None, map(str.split, top.decode("utf-8-sig", "replace").splitlines()))
    header = {key: words for key, *words in lines}
    if not all(header.get(key) for key in ("FIELDS", "SIZE", "TYPE", "DATA")):
        raise BadInput("it has no PCD header with the lines FIELDS, SIZE, TYPE and DATA")
    fields, text = header["FIELDS"], header["DATA"] == ["ascii"]
    counts = [int(count) for count in header.get("COUNT", ["1"] * len(fields))]
    if {len(counts), len(header["SIZE"]), len(header["TYPE"])} != {len(fields)} or sum(counts) > 10_000:
        raise BadInput("the FIELDS, SIZE, TYPE and COUNT of its header do not fit each other")
    size = header.get("POINTS") or header["WIDTH"] + header.get("HEIGHT", [])
    check_count(points := int(np.prod([int(each) for each in size], dtype=object)), "points")
    mended: dict = {"size": header["SIZE"], "type": header["TYPE"], "data": header["DATA"][0]}
    if text:  # Survey coordinates are often declared as float32, which would round them.
        mended |= {"size": [8] * len(fields), "type": ["F"] * len(fields)}
    plain = tuple(f"f{i}" for i in range(len(fields)))
    metadata = MetaData(fields=plain, count=tuple(counts), points=points, width=points, **mended)
    body = read_records(path, len(top)).encode() if text else path.read_bytes()[len(top) :]
    content = io.BytesIO(metadata.compose_header().encode() + body)
    records = PointCloud.from_fileobj(io.BufferedReader(content)).pc_data.ravel()
    columns = [records[name] for name in records.dtype.names or ()]
    check_complete(len(columns[0]), points, "points")
    names = np.repeat(np.where(np.equal(counts, 1), fields, "_"), counts).tolist()
    # In text, a colour of type F is the float with its bits, except from PCL, which writes an opaque integer.
    for place in (names.index(name) for name in ("rgb", "rgba") if text and name in names):
        if header["TYPE"][fields.index(names[place])] == "F" and not (columns[place] >= 0xFF000000).all():
            columns[place] = columns[place].astype(np.float32)
    return from_named(names, columns)
