"""Point tables in text, as scanners, scripts and spreadsheets write them."""

import re
from array import array
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.columns import from_roles, from_unnamed
from ssl3d.data.readers.dialect import Dialect, find_dialect, find_header, split_cells
from ssl3d.data.readers.shape import Shape, are_bytes, check_complete, check_count, open_text

_NO_VALUE = {"", "na", "n/a", "#n/a", "null", "none", "-nan(ind)", "1.#qnan", "-1.#ind"}
_HEAD_LINES = 100
_LONGEST_LINE = 2**16
# A dot among decimal commas may group thousands, so it must not parse.
_DECIMAL_COMMA = str.maketrans(",.", ".!")


def read_table(path: Path) -> Shape:
    with open_text(path) as file:
        head = [file.readline(_LONGEST_LINE) for _ in range(_HEAD_LINES)]
    # PTS starts with the number of points, and has x, y, z, intensity, then the colours.
    is_pts = path.suffix.lower() == ".pts"
    announced = int(head[0]) if is_pts and head[0].strip().isdecimal() else 0
    check_count(announced, "points")
    dialect = find_dialect(head)
    roles = find_header(head, dialect)
    table = _read_columns(path, dialect, list(roles.values()) or dialect.numeric)
    if len(table) < announced:
        check_complete(len(table), announced, "points")
    if roles:
        return from_roles(dict(zip(roles, table.T, strict=True)))
    _refuse_split_decimals("".join(head[dialect.start :]), dialect, table)
    return from_unnamed(table, color_column=4 if is_pts else None)


def _refuse_split_decimals(text: str, dialect: Dialect, table: np.ndarray) -> None:
    """`0,5,1,25,2,75` is three numbers with decimal commas, or six."""
    whole_numbers = dialect.delimiter == "," and table.shape[1] >= 6 and not re.search('[."]', text)
    if whole_numbers and (not are_bytes(table[:, 3:6]) or re.search(r",0\d|-0,", text)):
        raise BadInput("its commas may separate columns or decimals; use decimal points, or add a header row")


def _read_columns(path: Path, dialect: Dialect, columns: list[int]) -> np.ndarray:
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


def _read_rows(lines: Iterator[str], dialect: Dialect, columns: list[int]) -> np.ndarray:
    above = set(islice(lines, dialect.start))
    values = array("d")
    for number, line in enumerate(lines, dialect.start + 1):
        cells = split_cells(line, dialect.delimiter)
        # Joined files repeat their header, or their number of points.
        if not cells or line in above or (above and len(cells) == 1 and cells[0].isdecimal()):
            continue
        needed = max(columns) + 1 if dialect.delimiter else dialect.width
        if len(cells) < needed or any(cells[dialect.width :]):
            raise BadInput(
                f"line {number} ('{line.strip()[:40]}') differs from the rows of {dialect.width} values; "
                "repair or remove it"
            )
        values.extend(_read_number(cells[column], dialect, number) for column in columns)
    return np.frombuffer(values).reshape(-1, len(columns))


def _read_number(cell: str, dialect: Dialect, line: int) -> float:
    try:
        return float((cell.translate(_DECIMAL_COMMA) if dialect.decimal_comma else cell).replace("−", "-"))
    except ValueError:
        if cell.lower() in _NO_VALUE:
            return np.nan
        example = "-1234,5" if dialect.decimal_comma else "-1234.5"
        raise BadInput(f"line {line} has '{cell[:40]}'; write a number like {example}") from None
