"""Point tables in text, as scanners, scripts and spreadsheets write them."""

import csv
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.columns import find_roles, from_roles, from_unnamed
from ssl3d.data.readers.shape import Shape, are_bytes, check_complete, check_count, open_text

_DELIMITERS = (";", ",", "\t", "|", None)  # None is any run of blanks
_NUMBER = re.compile(r"[-+−]?(\d+([.,]\d+|\.)?|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf|infinity)", re.IGNORECASE)
_NO_VALUE = {"", "na", "n/a", "#n/a", "null", "none", "-nan(ind)", "1.#qnan", "-1.#ind"}
_COMMENT = ("#", "//", "%")
_HEAD_LINES = 100
_LONGEST_LINE = 2**16
# A dot among decimal commas may group thousands, so it must not parse.
_DECIMAL_COMMA = str.maketrans(",.", ".!")


@dataclass(frozen=True)
class _Dialect:
    delimiter: str | None
    width: int
    start: int
    """How many lines stand above the first point."""
    numeric: list[int]
    """The columns that hold numbers."""
    decimal_comma: bool


def read_table(path: Path) -> Shape:
    with open_text(path) as file:
        head = [file.readline(_LONGEST_LINE) for _ in range(_HEAD_LINES)]
    announced = None
    if path.suffix.lower() == ".pts" and head[0].strip().isdecimal():
        check_count(announced := int(head[0]), "points")
    dialect = _find_dialect(head)
    roles = _read_header(head[: dialect.start], dialect)
    table = _read_columns(path, dialect, list(roles.values()) or dialect.numeric)
    if announced and len(table) < announced:
        check_complete(len(table), announced, "points")
    if roles:
        return from_roles(dict(zip(roles, table.T, strict=True)))
    _refuse_split_decimals(head[dialect.start :], dialect, table)
    # PTS has x, y, z, intensity, then the colours.
    return from_unnamed(table, color_column=4 if path.suffix.lower() == ".pts" else None)


def _split(line: str, delimiter: str | None) -> list[str]:
    """A line's cells; none for a comment or an empty row."""
    line = line.partition(" #")[0]
    if line.lstrip().startswith(_COMMENT) and not line.startswith("#N/A"):
        return []
    if delimiter and '"' in line:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    else:
        cells = line.split(delimiter)
    cells = [cell.strip().strip('"') for cell in cells]
    return cells if any(cells) else []


def _count_numbers(cells: Iterable[str]) -> int:
    return sum(1 for cell in cells if _NUMBER.fullmatch(cell))


def _find_dialect(head: list[str]) -> _Dialect:
    """The delimiter is the one that cuts the last lines of the head into the most even rows of numbers."""
    lines = [line for line in head if line.strip()][-20:]
    votes = Counter(
        (delimiter, len(cells))
        for delimiter in _DELIMITERS
        for line in lines
        if (delimiter or "") in line and _count_numbers(cells := _split(line, delimiter)) >= 3
    )
    if not votes:
        raise BadInput(
            "it has no rows of three plain numbers x, y, z (without units or thousands separators)"
        )
    delimiter, width = max(votes, key=votes.__getitem__)
    rows = [_split(line, delimiter) for line in head]
    column_numbers = [str(column) for column in range(width)]
    start = next(
        index
        for index, cells in enumerate(rows)
        if _count_numbers(cells) >= 2 and (len(cells) == width or _count_numbers(cells) == len(cells))
    )
    # pandas heads unnamed columns with 0, 1, 2.
    if rows[start] in (column_numbers, ["", *column_numbers[:-1]]) and any("." in line for line in lines):
        start += 1
    rows = [cells for cells in rows[start:] if len(cells) == width]
    numeric = [
        column
        for column, cells in enumerate(zip(*rows, strict=True))
        if 2 * _count_numbers(cells) > sum(map(bool, cells))
    ]
    if len(numeric) < 3:
        raise BadInput("it has fewer than three columns of numbers")
    with_comma = [cells[column] for cells in rows for column in numeric if "," in cells[column]]
    if with_comma and delimiter != ";":
        _refuse_thousands(with_comma, [cells[column] for cells in rows for column in numeric[:3]])
    return _Dialect(delimiter, width, start, numeric, decimal_comma=bool(with_comma))


def _refuse_thousands(with_comma: list[str], coordinates: list[str]) -> None:
    grouped = all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in with_comma)
    if grouped and not all("," in cell for cell in coordinates):
        raise BadInput(f"'{with_comma[0]}' may be thousands or decimals; save it with decimal points only")


def _refuse_split_decimals(lines: list[str], dialect: _Dialect, table: np.ndarray) -> None:
    """`0,5,1,25,2,75` is three numbers with decimal commas, or six."""
    whole_numbers = dialect.delimiter == "," and table.shape[1] >= 6 and "." not in "".join(lines)
    if whole_numbers and (not are_bytes(table[:, 3:6]) or re.search(r",0\d|-0,", "".join(lines))):
        raise BadInput("its commas may separate columns or decimals; use decimal points, or add a header row")


def _read_header(lines: list[str], dialect: _Dialect) -> dict[str, int]:
    """The roles of the columns, if a line above the points names x, y and z."""
    unknown: list[str] = []
    for line in filter(str.strip, lines):
        bare = re.sub(r"\s*(\(.*?\)|\[.*?\])", "", line).lstrip("#/%")
        names = _split(bare, dialect.delimiter)
        if len(names) <= 1:
            names = re.split(r"[\s,;]+", bare.strip())
        roles = find_roles(names)
        is_header = not line.startswith(_COMMENT)
        if roles.keys() >= set("xyz"):
            if (
                len(names) == dialect.width
                or sum(map(bool, names)) == len(dialect.numeric) == max(dialect.numeric) + 1
            ):
                return {role: column for role, column in roles.items() if column in dialect.numeric}
            if is_header and len(names[0]) < 4 and dialect.numeric != [0, 1, 2]:
                raise BadInput(f"its header names {len(names)} columns, but its rows have {dialect.width}")
        elif is_header and len(names) == dialect.width and not _count_numbers(names):
            unknown = names
    if any(name.lower() in ("lat", "latitude") for name in unknown):
        raise BadInput("it holds latitudes and longitudes; project them to metres first")
    if unknown and len(dialect.numeric) > 3:
        raise BadInput(f"its header ({', '.join(unknown)[:80]}) has no x, y and z; name the coordinates so")
    return {}


def _read_columns(path: Path, dialect: _Dialect, columns: list[int]) -> np.ndarray:
    """NumPy reads an even table quickly. Any other is read row by row, which can name a faulty line."""
    with open_text(path) as file:
        lines: Iterator[str] = islice(file, dialect.start, None)
        if dialect.decimal_comma and dialect.delimiter != ",":
            lines = (line.translate(_DECIMAL_COMMA) for line in lines)
        try:
            table = np.loadtxt(lines, delimiter=dialect.delimiter, quotechar='"', comments=None, ndmin=2)
            return table if columns == list(range(table.shape[1])) else table[:, columns]
        except (ValueError, IndexError):
            file.seek(0)
            return _read_rows(file, dialect, columns)


def _read_rows(lines: Iterator[str], dialect: _Dialect, columns: list[int]) -> np.ndarray:
    above = set(islice(lines, dialect.start))
    values = array("d")
    for number, line in enumerate(lines, dialect.start + 1):
        cells = _split(line, dialect.delimiter)
        # Joined files repeat their header, or their number of points.
        if not cells or line in above or (above and len(cells) == 1 and cells[0].isdecimal()):
            continue
        needed = max(columns) + 1 if dialect.delimiter else dialect.width
        if len(cells) < needed or any(cells[dialect.width :]):
            raise BadInput(
                f"line {number} has {len(cells)} values and the others have {dialect.width}; "
                f"repair or remove '{line.strip()[:40]}'"
            )
        values.extend(_read_number(cells[column], dialect, number) for column in columns)
    return np.frombuffer(values).reshape(-1, len(columns))


def _read_number(cell: str, dialect: _Dialect, line: int) -> float:
    try:
        return float((cell.translate(_DECIMAL_COMMA) if dialect.decimal_comma else cell).replace("−", "-"))
    except ValueError:
        if cell.lower() in _NO_VALUE:
            return np.nan
        example = "-1234,5" if dialect.decimal_comma else "-1234.5"
        raise BadInput(f"line {line} has '{cell[:40]}'; write a number like {example}") from None
