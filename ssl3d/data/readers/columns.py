"""What the columns of a table, an array or a file's records mean."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.data.shapes.shape import Shape

NAME_THEM = "name its columns with --columns, such as --columns id,x,y,z,r,g,b"
_AXIS = "(?:points?|pos|position|coord|coordinate|cartesian)?{0}(?:coord|coordinate|pos|[mc]?m|ft)?"
_AXIS += "|points(?:m?xyz)?{1}|xyz{1}|"
_HUE = "{1}f?|(?:diffuse|colou?r)?{0}|(?:rgba?|colou?rs?)[{1}{2}]"
_SPELLINGS = {
    "x": _AXIS.format("x", 0) + "east|easting",
    "y": _AXIS.format("y", 1) + "north|northing",
    "z": _AXIS.format("z", 2) + "elev|elevation|height",
    **{hue: _HUE.format(hue, hue[0], i) for i, hue in enumerate(("red", "green", "blue"))},
    **{f"n{axis}": f"n{axis}|(?:nor)?norm(?:als?)?[{axis}{i}]" for i, axis in enumerate("xyz")},
    **{f"fdc{i}": f"fdc{i}" for i in range(3)},
    "packed": "rgba?",
    "intensity": "i|intensity|intensities|reflectance|reflectivity|remission",
    "part": "labels?|parts?|segment|class|classification|semantic(?:label)?",
}
_SH_CONSTANT = 0.28209479177387814
"""A Gaussian splat's `f_dc` is scaled by this first spherical harmonic to give its colour."""


@lru_cache(64)
def find_roles(names: tuple[str, ...]) -> dict[str, int]:
    """Return the place of each known column among `names`. The shorter name wins, as z over height."""
    plain = [re.sub(r"^scalar|\(.*?\)|\[.*?\]|[\W_]", "", name.lower()) for name in names]
    roles = {}
    for role, spelling in _SPELLINGS.items():
        if matches := [name for name in plain if re.fullmatch(spelling, name)]:
            roles[role] = plain.index(min(matches, key=lambda name: (name != "label", len(name))))
    return roles


def has_axes(names: Sequence[str]) -> bool:
    return find_roles(tuple(names)).keys() >= set("xyz")


def parse_columns(columns: str | None) -> list[str]:
    """Return the names in the value of `--columns`."""
    names = [name.strip() for name in columns.split(",")] if columns else []
    if columns and not has_axes(names):
        raise BadInput(f"--columns {columns} must name x, y and z, as in id,x,y,z,r,g,b,intensity,label.")
    return names


def is_filled(column: np.ndarray) -> bool:
    """Tell whether a column holds any number."""
    return column.dtype.kind in "iuf" and not (len(column) and np.isnan(column[0]) and np.isnan(column).all())


def from_named(names: Sequence[str], columns: Sequence[np.ndarray]) -> Shape:
    """Return the shape in `columns`, each (N,). There may be more columns than `names`."""
    if not has_axes(names):
        raise BadInput(f"its fields ({', '.join(names)[:80]}) have no x, y and z")
    if len(names) > len(columns):
        raise BadInput(f"{len(names)} columns are named, but its rows have {len(columns)}")
    roles, unused = find_roles(tuple(names)), dict(enumerate(names))

    def take(*wanted: str) -> np.ndarray | None:
        places = [roles.get(role, -1) for role in wanted]
        if not all(place in unused and is_filled(columns[place]) for place in places):
            return None
        for place in places:
            del unused[place]
        taken = np.stack([columns[place] for place in places], 1)
        return taken if len(places) > 1 else taken[:, 0]

    points, colors, normals = take("x", "y", "z"), take("red", "green", "blue"), take("nx", "ny", "nz")
    if colors is None and (splat := take("fdc0", "fdc1", "fdc2")) is not None:
        colors = (0.5 + _SH_CONSTANT * splat).clip(0, 1)
    if colors is None and (packed := take("packed")) is not None:
        # PCL keeps a colour's bits in a float32.
        is_float = packed.dtype == np.float32 or (packed % 1).any()
        bits = packed.astype(np.float32).view(np.uint32) if is_float else packed.astype(np.uint32)
        colors = np.stack([bits >> shift for shift in (16, 8, 0)], 1).astype(np.uint8)
    if points is None:
        raise BadInput("its x, y or z holds no numbers, or only NaN")
    normals = normals if normals is not None and normals.any() else None  # Splats hold zeros there.
    shape = Shape(points, colors=colors, normals=normals, parts=take("part"), intensity=take("intensity"))
    return shape.leaving_out("these fields", (name for name in unused.values() if name.strip("_")))


def from_unnamed(table: np.ndarray) -> Shape:
    """Return the shape in unnamed columns. They start with x, y, z, and normals or colours may follow."""
    if (width := table.shape[1]) < 3:
        raise BadInput("it has fewer than three columns of numbers")
    if width == 3:
        return Shape(table)
    rows = table[:: 1 + len(table) // 10_000].astype(float)
    rows = rows[np.isfinite(rows[:, :3]).all(1)]
    names, notes = ["x", "y", "z"] + [""] * (width - 3), []
    for kind, roles, fits in (("normals", "nx ny nz", _are_normals), ("colours", "r g b", _are_colors)):
        free = [start for start in range(3, width - 2) if not any(names[start : start + 3])]
        if len(starts := [start for start in free if fits(rows[:, start : start + 3])]) == 1:
            names[starts[0] : starts[0] + 3] = roles.split()
            notes.append(f"columns {starts[0] + 1} to {starts[0] + 3} have no names and were taken as {kind}")
    whole, steps = (rows % 1 == 0).all(0), np.diff(rows[:, 0])
    gridded = width > 4 and whole[1] and not (whole[2:5].any() or names[3])  # FARO's row, column, x, y, z
    numbered = whole[0] and ((steps > 0).all() or not whole[1:4].any() or gridded)
    timed = not names[3] and not whole[3] and (steps >= 0).all() and (steps > 0).sum() > len(steps) / 2
    if len(rows) > 3 and (numbered or timed):
        raise BadInput(f"its first column may be x or a point's number, row or time; {NAME_THEM}")
    if unused := ", ".join(str(place) for place, name in enumerate(names, 1) if not name):
        notes.append(f"columns without a name ({unused}) were left out; --columns names them")
    return replace(from_named(names, list(table.T)), notes=tuple(notes))


def _are_normals(triple: np.ndarray) -> bool:
    lengths = np.linalg.norm(triple, axis=1)
    return bool((lengths > 0).any() and (abs(lengths[lengths > 0] - 1) < 0.02).all())


def _are_colors(triple: np.ndarray) -> bool:
    """Tell whether these are bytes, or 255ths, and none is a code like a return number, a ring or a class."""
    levels = triple * 255 if triple.max(initial=0) <= 1 else triple
    if not len(levels) or not (abs(levels - levels.round().clip(0, 255)) < 0.13).all():
        return False
    distinct = [len(np.unique(channel)) for channel in levels.T]
    small, coarse = levels.max(0) < 32, min(distinct) <= min(32, max(distinct) / 3)
    return not (coarse or small.all() or (small & (levels.min(0) > 0)).any())
