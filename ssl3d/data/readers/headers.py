"""The top of a point table: its separator, its header, and where its points begin."""

import csv
import re
from itertools import takewhile

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.columns import NAME_THEM, find_roles, has_axes

# None is any run of blanks. The comma comes last, since beside another separator it is the decimal mark.
_SEPARATORS = (";", "\t", "|", None, ",")
COMMENT = re.compile(r"[ \t]*(#(?![A-Z/0]{3,}[!?,;\t])|//|%|```)")  # but not a spreadsheet's #N/A
REMARK = re.compile(r"#(?<= #)(?!\d|[A-Z/0]{3,}[!?,;\s]).*")  # It ends a row, unlike a name: Pole #2.
# Grouped digits and accountants' signs count, so that they are refused by line and not taken for text.
NUMBER = re.compile(
    r"(?i)[-+−(]?(\d+([.,'’\s]\d{3})*([.,]\d+|\.)?|[.,]\d+)([ed][-+]?\d+)?[-)]?|[-+]?(nan|inf)"
)
NO_VALUE = re.compile(r"(?i:|#?n/?a|null|none|-nan\(ind\)|-?1\.#(qnan|ind)0*|#[a-z/0]+[!?])")
_MOST_COLUMNS = 512


def _cells(line: str, separator: str | None) -> list[str]:
    line = REMARK.sub("", line)
    cells = next(csv.reader([line], delimiter=separator), []) if separator else line.split()
    return [cell.strip().strip('"') for cell in cells]


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((place + 1 for place, cell in enumerate(cells) if cell), default=0)]


def _numbers(cells: list[str]) -> int:
    return sum(1 for cell in cells if NUMBER.fullmatch(cell))


def typical_row(head: list[str]) -> tuple[str | None, list[str]]:
    """Return the separator and the cells of a row amid the first lines, away from titles and totals."""
    filled = [line for line in head if re.search(r"\d", line) and not COMMENT.match(line)]
    for line in filled[len(filled) // 2 :] + filled:
        for separator in _SEPARATORS:
            if (separator or "") in line and _numbers(cells := _cells(line, separator)) >= 3:
                if len(cells) > _MOST_COLUMNS:
                    raise BadInput(f"it has over {_MOST_COLUMNS} columns; save one point a row")
                return separator, cells
    raise BadInput("it has no rows of three plain numbers x, y, z")


def find_header(head: list[str], separator: str | None, typical: list[str]) -> tuple[list[str], int]:
    """Return the columns' names, if a line above the points has any, and the line of the first point."""
    header, start, width = list[str](), None, len(typical)
    counting = [str(place) for place in range(width)]  # pandas heads unnamed columns with 0, 1, 2.
    for index, line in enumerate(head):
        cells = [] if COMMENT.match(line) else _cells(line, separator)
        if index == 0 and cells in (counting, ["", *counting[:-1]]) and "." in "".join(typical):
            continue
        if cells == typical or (_numbers(cells) >= 2 and len(cells) in (width, _numbers(cells))):
            start = index if start is None else start
            if cells == typical:
                break
            continue
        # A header may have a comment mark, a lead-in like `Columns:`, and units in brackets.
        bare = re.sub(r"^[#/%]*(\s*\w+: )?|\s?(\([^()]*\)|\[[^][]*\])", "", line[:10_000]).strip(" ")
        names = _trimmed(_cells(bare, separator))
        names = names if len(names) > 1 else re.split(r"[\s,;]+", bare)
        if not cells and not _fits(names, typical) and not (len(names) > width and has_axes(names[:3])):
            continue  # It is a plain comment.
        if has_axes(names) and (start is None or not has_axes(header)):
            header, start = names, None
        elif start is None and not has_axes(header) and all(names[1:]) and not _numbers(names):
            header = names if cells and len(names) == len(_trimmed(typical)) else header
    return header, start or 0


def header_names(header: list[str], typical: list[str]) -> list[str]:
    """Return the names that `header` gives the columns.

    There are none if the coordinates plainly come first, after a point's name if there is one.
    """
    if has_axes(header):
        if _fits(header, typical):
            return header
        # Where a name has a blank in it, those before the first unknown name still have their places.
        names = list(takewhile(lambda name: find_roles((name,)), header[: len(typical)]))
        if len(header) > len(typical) and has_axes(names):
            return names
        raise BadInput(f"its header names {len(header)} columns, its rows have {len(typical)}; {NAME_THEM}")
    if {"lat", "latitude"} & {name.lower() for name in header}:
        raise BadInput("it holds latitudes and longitudes; project them to metres first")
    if header and (_numbers(typical) > 3 or find_roles(tuple(header)).keys() & set("xyz")):
        raise BadInput(f"its header ({', '.join(header)[:80]}) has no x, y and z; {NAME_THEM}")
    third = [place for place, cell in enumerate(typical) if NUMBER.fullmatch(cell)][2]
    if not all(NUMBER.fullmatch(cell) or NO_VALUE.fullmatch(cell) for cell in typical[1:third]):
        raise BadInput(f"its first columns are not plain numbers; {NAME_THEM}")
    return []


def _fits(names: list[str], typical: list[str]) -> bool:
    return len(_trimmed(typical)) <= len(names) <= len(typical)
