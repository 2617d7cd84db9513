"""Point tables in text, as scanners, scripts and spreadsheets write them."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.columns import NAME_THEM, find_roles, from_named, from_unnamed, is_filled
from ssl3d.data.readers.headers import COMMENT, NO_VALUE, NUMBER, find_header, header_names, typical_row
from ssl3d.data.readers.shape import MOST_ELEMENTS, Shape, check_complete, check_count
from ssl3d.data.readers.text import read_lines

_CONVENTIONS = {
    (".pts", 4): "x y z intensity",
    (".pts", 7): "x y z intensity r g b",
    (".pts", 10): "x y z intensity r g b nx ny nz",
    (".xyzn", 6): "x y z nx ny nz",
    (".xyzrgb", 6): "x y z r g b",
}


def read_table(path: Path, names: list[str]) -> Shape:
    """Read a table, whose columns have `names`, else its header's, else those of its format's convention."""
    lines, suffix = read_lines(path), path.suffix.lower()
    head = list(islice(lines, 200))
    announced = int(head[0]) if suffix == ".pts" and head[0].strip().isdecimal() else 0
    check_count(announced, "points")
    separator, typical = typical_row(head)
    header, start = find_header(head, separator, typical)
    names = names or header_names(header, typical) or _CONVENTIONS.get((suffix, len(typical)), "").split()
    # A column of text is left out, whatever its name, and so is the index that pandas writes first.
    used = {place for place, cell in enumerate(typical) if NUMBER.fullmatch(cell) or NO_VALUE.fullmatch(cell)}
    if names:
        used = {place for role, place in find_roles(tuple(names)).items() if place in used or role in "xyz"}
    elif head[0].startswith(",0,1,2"):
        used.remove(0)
    sample, numbers = "".join(head[start:]), list(filter(NUMBER.fullmatch, typical))
    comma = _has_decimal_commas(sample, separator, numbers)
    columns = _parse(chain(head, lines), start, separator, len(typical), used, comma)
    check_complete(min(len(columns[0]), announced), announced, "points")
    shape = from_named(names, columns) if names else from_unnamed(np.stack([*filter(is_filled, columns)], 1))
    if separator == "," and len(numbers) >= max(6, len(names) + 1):
        _refuse_split_decimals(sample, shape)
    return shape


def _refuse_split_decimals(sample: str, shape: Shape) -> None:
    """`0,5,1,25,2,75` is three numbers with decimal commas, or six, unless it ends in plain colours."""
    separates = re.search(r'(?m)[."]|^[^,\n]*,-', sample)
    if not separates and (shape.colors is None or re.search(r",0\d|-0,", sample)):
        raise BadInput(f"its commas may separate columns or decimals; use decimal points, or {NAME_THEM}")


def _has_decimal_commas(sample: str, separator: str | None, numbers: list[str]) -> bool:
    found = re.findall(r'(?<=")-?\d+,\d+(?=[eE"])' if separator == "," else r"(?<!\d)\d+,\d+", sample)
    if not found or "." in "".join(numbers):
        return False
    # Where every coordinate has such a comma, both readings give the same shape.
    grouped = separator != ";" and all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", number) for number in found)
    if grouped and len(found) < 3 * len(re.findall(r"\d[^\r\n]*", sample)):
        raise BadInput(f"'{found[0]}' may be thousands or decimals; save it with decimal points only")
    return True


def _parse(
    lines: Iterator[str], start: int, separator: str | None, width: int, used: set[int], comma: bool
) -> list[np.ndarray]:
    """Return the columns from line `start` on. Those that are not `used` hold no numbers."""
    above, number, line = {line.strip() for line in islice(lines, start)}, 0, ""

    def rows() -> Iterator[str]:
        nonlocal number, line
        for number, line in enumerate(lines, start + 1):  # noqa: B007
            # Joined files repeat their header, or their number of points.
            repeated = above and (line.strip() in above or line.strip().isdecimal())
            if line.strip(' \t\r\n\x1a;,|"') and not repeated and not COMMENT.match(line):
                yield line.partition(" #")[0]

    def value(cell: str) -> float:
        cell = cell.strip(' "')
        try:  # A point among decimal commas may group thousands, so it must not parse.
            return float((cell.replace(".", "!").replace(",", ".") if comma else cell).replace("−", "-"))
        except ValueError:
            if NO_VALUE.fullmatch(cell):
                return np.nan
            raise BadInput(f"has '{cell[:40]}'; write a number like -1234{',' if comma else '.'}5") from None

    dtype = np.dtype([(str(place), float if place in used else "U1") for place in range(width)])
    converters: dict = {place: value for place in used if place < width}
    try:
        limited = islice(rows(), MOST_ELEMENTS + 1)
        table = np.loadtxt(limited, dtype, None, separator, converters, quotechar='"', ndmin=1)
    except ValueError as error:
        cause = error.__cause__ or f"('{line.strip()[:40]}') does not have {width} values like the others"
        raise BadInput(f"line {number} {cause}") from None
    return [table[str(place)] for place in range(width)]
