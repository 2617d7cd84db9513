"""Writing predictions to a table of labels, or to a PLY file for each shape."""

import csv
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.core.files import atomically
from ssl3d.core.spreadsheets import as_text
from ssl3d.data.readers import Shape
from ssl3d.inference.inputs import Inputs
from ssl3d.inference.outputs import check_output
from ssl3d.inference.prediction import Predictor

_COLUMNS = ("name", "label", "confidence")
_PLY_TYPES = {"float64": "double", "uint8": "uchar", "uint16": "ushort"}
_SIGNATURE = "predicted by ssl3d"


def write_labels(predictor: Predictor, inputs: Inputs, out: Path | None) -> list[dict[str, Any]]:
    """Classify, and return a row for each shape. `out` is a CSV file."""
    if out:
        check_output(out, ".csv", ",".join(_COLUMNS).encode())
    rows = [{column: getattr(prediction, column) for column in _COLUMNS} for prediction in predictor(inputs)]
    if out:
        with atomically(out) as scratch, scratch.open("w", newline="", encoding="utf-8-sig") as file:
            cells = (
                [as_text(row["name"]), as_text(row["label"]), f"{row['confidence']:.4f}"] for row in rows
            )
            csv.writer(file).writerows([_COLUMNS, *cells])
    return rows


def write_shapes(predictor: Predictor, inputs: Inputs, out: Path) -> list[dict[str, Any]]:
    """Segment or colorize, and return a row for each shape. `out` is a folder, or one shape's PLY file."""
    paths, rows = _destinations(inputs.files, out), []
    for prediction in predictor(inputs):
        assert prediction.shape is not None
        _write_ply(prediction.shape, paths[prediction.name])
        rows.append(
            {column: getattr(prediction, column) for column in _COLUMNS} | {"path": paths[prediction.name]}
        )
    return rows


def _destinations(files: Mapping[str, Path], out: Path) -> dict[str, Path]:
    """Mirror the inputs' tree below `out`. `a.obj` becomes `a.obj.ply`, which cannot clash with `a.ply`."""
    sources = {name: path.parent.resolve() / path.name for name, path in files.items()}
    root = Path(os.path.commonpath([source.parent for source in sources.values()]))
    paths = {}
    for name, source in sources.items():
        path = out if out.suffix.lower() == ".ply" else out / source.relative_to(root)
        paths[name] = path if path.suffix.lower() == ".ply" else path.with_name(f"{path.name}.ply")
        check_output(paths[name], ".ply", _SIGNATURE.encode())
    if len(set(paths.values())) < len(paths):
        raise BadInput(f"Several shapes would be written to one file under {out}. Give a folder with --out.")
    if {path.resolve() for path in paths.values()} & {source.resolve() for source in sources.values()}:
        raise BadInput(f"Writing to {out} would replace an input. Give another --out.")
    return paths


def _write_ply(shape: Shape, path: Path) -> None:
    """Write a shape, with its parts as `label` and as colours. Survey coordinates need the doubles.

    The bytes are laid out here, because plyfile writes faces one at a time.
    """
    from matplotlib import colormaps

    colors = shape.colors if shape.parts is None else colormaps["tab10"](shape.parts % 10, bytes=True)
    assert colors is not None
    columns = dict(
        zip(("x", "y", "z", "red", "green", "blue"), (*shape.points.T, *colors.T[:3]), strict=True)
    )
    if shape.parts is not None:
        columns["label"] = shape.parts
    header = [
        "ply",
        "format binary_little_endian 1.0",
        f"comment {_SIGNATURE}",
        f"element vertex {len(colors)}",
    ]
    header += [f"property {_PLY_TYPES[values.dtype.name]} {name}" for name, values in columns.items()]
    tables = [
        np.rec.fromarrays(
            list(columns.values()), dtype=[(name, values.dtype) for name, values in columns.items()]
        )
    ]
    if shape.triangles is not None:
        header += [f"element face {len(shape.triangles)}", "property list uchar int vertex_indices"]
        faces = np.recarray(len(shape.triangles), [("corners", "u1"), ("vertices", "<i4", 3)])
        faces["corners"], faces["vertices"] = 3, shape.triangles
        tables.append(faces)
    with atomically(path) as scratch, scratch.open("wb") as file:
        file.write("\n".join([*header, "end_header\n"]).encode())
        file.writelines(table.tobytes() for table in tables)
