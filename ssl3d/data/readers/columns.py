"""Which columns of a table or an array are coordinates, colours and part labels."""

import re
from collections.abc import Mapping

import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.shape import Shape, are_bytes

_AXIS = "(?:points?|pos|position|coord|coordinate)?{}(?:coord|coordinate|pos|[mc]?m|ft)?"
_SPELLINGS = {
    "x": _AXIS.format("x") + "|points0|east|easting",
    "y": _AXIS.format("y") + "|points1|north|northing",
    "z": _AXIS.format("z") + "|points2|elev|elevation|height",
    "red": "r|(?:diffuse)?red",
    "green": "g|(?:diffuse)?green",
    "blue": "b|(?:diffuse)?blue",
    "part": "(?:scalar)?(?:label|part)",
}
_ROWS_TO_JUDGE = 10_000


def find_roles(names: list[str] | tuple[str, ...]) -> dict[str, int]:
    """Where the columns that matter stand among `names`. The plainest spelling wins: z over height."""
    plain = [re.sub(r"[\W_]", "", name.lower()) for name in names]
    roles = {}
    for role, spelling in _SPELLINGS.items():
        if matches := [name for name in plain if re.fullmatch(spelling, name)]:
            roles[role] = plain.index(min(matches, key=len))
    return roles


def from_roles(columns: Mapping[str, np.ndarray]) -> Shape:
    """The shape in columns that are keyed by their roles."""
    if not columns.keys() >= set("xyz"):
        raise BadInput("it has no fields x, y and z")
    channels = [columns[role] for role in ("red", "green", "blue") if role in columns]
    return Shape(
        np.stack([columns[axis] for axis in "xyz"], 1, dtype=np.float64),
        colors=np.stack(channels, 1) if len(channels) == 3 else None,
        parts=columns.get("part"),
    )


def from_records(records: np.ndarray) -> Shape:
    """The shape in a structured array."""
    names = records.dtype.names or ()
    return from_roles({role: records[names[column]] for role, column in find_roles(names).items()})


def from_unnamed(table: np.ndarray, color_column: int | None = None) -> Shape:
    """The shape in columns without names: perhaps a point number, then x, y, z, then anything.

    Colours are told from normals and the like by their values. `color_column` says where the format has them.
    """
    if table.shape[1] > 3 and len(table) > 3 and _are_point_numbers(table[:, 0]):
        table = table[:, 1:]
    starts = _color_starts(table[:: 1 + len(table) // _ROWS_TO_JUDGE]) if table.shape[1] >= 6 else []
    if color_column in starts:
        starts = [color_column]
    if len(starts) > 1:
        return Shape(table[:, :3], doubt="several columns could be the colours; name them in a header row")
    return Shape(table[:, :3], colors=table[:, starts[0] : starts[0] + 3] if starts else None)


def _are_point_numbers(column: np.ndarray) -> bool:
    return bool((column[1:] > column[:-1]).all() and (column == column.round()).all())


def _color_starts(table: np.ndarray) -> list[int]:
    table = table[np.isfinite(table[:, :3]).all(1)]
    triples = {start: table[:, start : start + 3] for start in range(3, table.shape[1] - 2)}
    normals = [start for start, triple in triples.items() if start % 3 == 0 and _are_normals(triple)]
    return [
        start
        for start, triple in triples.items()
        if all(abs(start - normal) >= 3 for normal in normals)
        and (are_bytes(triple) or ((triple >= 0) & (triple <= 1)).all())
    ]


def _are_normals(triple: np.ndarray) -> bool:
    lengths = np.linalg.norm(triple.astype(float), axis=1)
    return not ((lengths > 0) & (abs(lengths - 1) > 0.02)).any()
