"""How a point table is written: its delimiter, its decimal mark, and what stands above its points."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.columns import find_roles

# None is any run of blanks. The comma comes last, since it may be the decimal mark.
_DELIMITERS = (";", "\t", "|", None, ",")
_COMMENT = ("#", "//", "%")
# Grouped digits and accountants' signs count, so that they are refused by line and not taken for text.
_NUMBER = re.compile(
    r"[-+−(]?(\d+([.,'’\s]\d{3})*([.,]\d+|\.)?|[.,]\d+)([ed][-+]?\d+)?[-)]?|[-+]?(nan|inf|infinity)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Dialect:
    delimiter: str | None
    width: int
    start: int
    """How many lines stand above the first point."""
    numeric: list[int]
    """The columns that hold numbers."""
    text: list[int]
    """The other columns that are not empty."""
    decimal_comma: bool


def split_cells(line: str, delimiter: str | None) -> list[str]:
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


def find_dialect(head: list[str]) -> Dialect:
    """The dialect of a file that begins with the lines `head`."""
    delimiter, width = _find_delimiter(head)
    rows = [split_cells(line, delimiter) for line in head]
    start = next(
        index
        for index, cells in enumerate(rows)
        if _count_numbers(cells) >= 2 and len(cells) in (width, _count_numbers(cells))
    )
    # pandas heads unnamed columns with 0, 1, 2.
    counting = [str(column) for column in range(width)]
    if rows[start] in (counting, ["", *counting[:-1]]) and "." in "".join(head[start:]):
        start += 1
    columns = list(zip(*(cells for cells in rows[start:] if len(cells) == width), strict=True))
    numeric = [
        index for index, cells in enumerate(columns) if 2 * _count_numbers(cells) > sum(map(bool, cells))
    ]
    text = [index for index, cells in enumerate(columns) if any(cells) and index not in numeric]
    with_comma = [cell for index in numeric for cell in columns[index] if "," in cell]
    if with_comma and delimiter != ";":
        _refuse_thousands(with_comma, [cell for index in numeric[:3] for cell in columns[index]])
    return Dialect(delimiter, width, start, numeric, text, any("." not in cell for cell in with_comma))


def _find_delimiter(head: list[str]) -> tuple[str | None, int]:
    """The delimiter that cuts most of the last lines into equally wide rows of numbers, and their width."""
    lines = [line for line in head if line.strip(' \t\n;,|"')][-20:]
    votes = Counter(
        (delimiter, len(cells))
        for delimiter in _DELIMITERS
        for line in lines
        if (delimiter or "") in line and _count_numbers(cells := split_cells(line, delimiter)) >= 3
    )
    if not votes:
        raise BadInput("it has no rows of three numbers x, y, z")
    return max(votes, key=votes.__getitem__)


def _refuse_thousands(with_comma: list[str], coordinates: list[str]) -> None:
    """Where every coordinate has such a comma, both readings give the same shape."""
    grouped = all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in with_comma)
    if grouped and not all("," in cell for cell in coordinates):
        raise BadInput(f"'{with_comma[0]}' may be thousands or decimals; save it with decimal points only")


def find_header(head: list[str], dialect: Dialect) -> dict[str, int]:
    """The columns' roles, if a line above the points names x, y and z. Else their order must be plain."""
    numeric, doubt = dialect.numeric, ""
    for line in filter(str.strip, head[: dialect.start]):
        names = _split_names(line, dialect.delimiter)
        roles = find_roles(names)
        axes = roles.keys() & set("xyz")
        # Rows may end in a delimiter that the header lacks.
        fits = len(names) in (dialect.width, max(numeric + dialect.text, default=0) + 1)
        if fits and len(axes) == 3:
            return {role: column for role, column in roles.items() if role in axes or column in numeric}
        if fits and {"lat", "latitude"} & {name.lower() for name in names}:
            raise BadInput("it holds latitudes and longitudes; project them to metres first")
        if line.startswith(_COMMENT):
            continue
        if len(axes) == 3 and len(numeric) > 3:
            doubt = f"its header names {len(names)} columns, but its rows have {dialect.width}"
        elif fits and all(names[1:]) and not _count_numbers(names) and (axes or len(numeric) > 3):
            doubt = f"its header ({', '.join(names)[:80]}) has no x, y and z"
    # One column of text, such as a point's name, may precede the coordinates.
    if len(numeric) < 3 or [column for column in dialect.text if column < numeric[2]] not in ([], [0]):
        doubt = doubt or "its first columns are not plain numbers"
    if doubt:
        raise BadInput(f"{doubt}; name every column in a header row, the coordinates as x, y and z")
    return {}


def _split_names(line: str, delimiter: str | None) -> list[str]:
    """Without a comment mark, a lead-in like `Columns:`, and units in brackets."""
    bare = re.sub(r"^[#/%]*(\s*\w+: )?|\s*(\(.*?\)|\[.*?\])", "", line).strip("\n ")
    names = split_cells(bare, delimiter)
    return names if len(names) > 1 else re.split(r"[\s,;]+", bare)
