"""Point tables in text, as scanners, scripts and spreadsheets write them."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice, takewhile
from pathlib import Path

import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.columns import NAME_THEM, find_roles, from_named, from_unnamed, has_axes, is_filled
from ssl3d.data.readers.shape import MOST_ELEMENTS, Shape, check_complete, check_count
from ssl3d.data.readers.text import read_lines

# None is any run of blanks. The comma comes last, since beside another separator it is the decimal mark.
_SEPARATORS = (";", "\t", "|", None, ",")
_COMMENT = re.compile(r"\s*(#(?![A-Z/0]{3,}[!?,;\t])|//|%|```)")  # but not a spreadsheet's #N/A
# Grouped digits and accountants' signs count, so that they are refused by line and not taken for text.
_NUMBER = re.compile(
    r"(?i)[-+−(]?(\d+([.,'’\s]\d{3})*([.,]\d+|\.)?|[.,]\d+)([ed][-+]?\d+)?[-)]?|[-+]?(nan|inf)"
)
_NO_VALUE = re.compile(r"(?i)|#?n/?a|null|none|-nan\(ind\)|-?1\.#(qnan|ind)0*|#[a-z/0]+[!?]")
_MOST_COLUMNS = 512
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
    separator, typical = _typical_row(head)
    header, start = _find_header(head, separator, typical)
    numeric = [place for place, cell in enumerate(typical) if _NUMBER.fullmatch(cell)]
    if not names and has_axes(header):
        names = _fitted(header, typical)
    elif not names:
        _refuse_unclear(header, typical, numeric)
        names = _CONVENTIONS.get((suffix, len(typical)), "").split()
    # A column of text is left out, whatever its name, and so is the index that pandas writes first.
    used = {*numeric, *(place for place, cell in enumerate(typical) if _NO_VALUE.fullmatch(cell))}
    if roles := find_roles(tuple(names)):
        used = {place for role, place in roles.items() if place in used or role in "xyz"}
    elif head[0].startswith(",0,1,2"):
        used.remove(0)
    sample = "".join(head[start:])
    comma = _has_decimal_commas(sample, separator, [typical[place] for place in numeric])
    columns = _parse(chain(head, lines), start, separator, len(typical), used, comma)
    check_complete(min(len(columns[0]), announced), announced, "points")
    shape = (
        from_named(names, columns) if names else from_unnamed(np.stack(list(filter(is_filled, columns)), 1))
    )
    # `0,5,1,25,2,75` is three numbers with decimal commas, or six.
    whole = separator == "," and len(numeric) >= max(6, len(names) + 1) and not re.search('[."]', sample)
    if (
        whole
        and (shape.colors is None or re.search(r",0\d|-0,", sample))
        and not re.search(r"(?m)^[^,]*,-", sample)
    ):
        raise BadInput(f"its commas may separate columns or decimals; use decimal points, or {NAME_THEM}")
    return shape


def _fitted(header: list[str], typical: list[str]) -> list[str]:
    if len(_trimmed(typical)) <= len(header) <= len(typical):
        return header
    # Where a name has a blank in it, those before the first unknown name still have their places.
    names = list(takewhile(lambda name: find_roles((name,)), header[: len(typical)]))
    if len(header) < len(typical) or not has_axes(names):
        raise BadInput(
            f"its header names {len(header)} columns, but its rows have {len(typical)}; {NAME_THEM}"
        )
    return names


def _cells(line: str, separator: str | None) -> list[str]:
    line = line.partition(" #")[0].strip("\r\n")
    cells = next(csv.reader([line], delimiter=separator), []) if separator else line.split()
    return [cell.strip().strip('"') for cell in cells]


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((place + 1 for place, cell in enumerate(cells) if cell), default=0)]


def _numbers(cells: list[str]) -> int:
    return sum(1 for cell in cells if _NUMBER.fullmatch(cell))


def _typical_row(head: list[str]) -> tuple[str | None, list[str]]:
    """Return the separator and the cells of a row amid the first lines, away from titles and totals."""
    filled = [line for line in head if re.search(r"\d", line) and not _COMMENT.match(line)]
    for line in filled[len(filled) // 2 :] + filled:
        for separator in _SEPARATORS:
            if (separator or "") in line and _numbers(cells := _cells(line, separator)) >= 3:
                if len(cells) > _MOST_COLUMNS:
                    raise BadInput(f"it has over {_MOST_COLUMNS} columns; save one point a row")
                return separator, cells
    raise BadInput("it has no rows of three plain numbers x, y, z")


def _find_header(head: list[str], separator: str | None, typical: list[str]) -> tuple[list[str], int]:
    """Return the columns' names, if a line above the points has any, and the line of the first point."""
    header, start, width = list[str](), None, len(typical)
    counting = [str(place) for place in range(width)]  # pandas heads unnamed columns with 0, 1, 2.
    for index, line in enumerate(head):
        cells = [] if _COMMENT.match(line) else _cells(line, separator)
        if index == 0 and cells in (counting, ["", *counting[:-1]]) and "." in "".join(typical):
            continue
        if cells == typical or (_numbers(cells) >= 2 and len(cells) in (width, _numbers(cells))):
            start = index if start is None else start
            if cells == typical:
                break
            continue
        # A header may have a comment mark, a lead-in like `Columns:`, and units in brackets.
        bare = re.sub(r"^[#/%]*(\s*\w+: )?|\s?(\([^()]*\)|\[[^][]*\])", "", line[:10_000]).strip("\r\n ")
        names = _trimmed(_cells(bare, separator))
        names = names if len(names) > 1 else re.split(r"[\s,;]+", bare)
        if has_axes(names) and (start is None or not has_axes(header)):
            header, start = names, None
        elif start is None and not has_axes(header) and all(names[1:]) and not _numbers(names):
            header = names if cells and len(names) == len(_trimmed(typical)) else header
    return header, start or 0


def _refuse_unclear(header: list[str], typical: list[str], numeric: list[int]) -> None:
    """Without names, the coordinates are the first three columns, after a point's name if there is one."""
    if {"lat", "latitude"} & {name.lower() for name in header}:
        raise BadInput("it holds latitudes and longitudes; project them to metres first")
    if header and (len(numeric) > 3 or find_roles(tuple(header)).keys() & set("xyz")):
        raise BadInput(f"its header ({', '.join(header)[:80]}) has no x, y and z; {NAME_THEM}")
    if not all(_NUMBER.fullmatch(cell) or _NO_VALUE.fullmatch(cell) for cell in typical[1 : numeric[2]]):
        raise BadInput(f"its first columns are not plain numbers; {NAME_THEM}")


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
            if line.strip(' \t\r\n\x1a;,|"') and not repeated and not _COMMENT.match(line):
                yield line.partition(" #")[0]

    def value(cell: str) -> float:
        cell = cell.strip(' "')
        try:  # A point among decimal commas may group thousands, so it must not parse.
            return float((cell.replace(".", "!").replace(",", ".") if comma else cell).replace("−", "-"))
        except ValueError:
            if _NO_VALUE.fullmatch(cell):
                return np.nan
            raise BadInput(f"has '{cell[:40]}'; write a number like -1234{',' if comma else '.'}5") from None

    dtype = [(str(place), float if place in used else "U1") for place in range(width)]
    converters = {place: value for place in used if place < width}
    try:
        table = np.loadtxt(
            islice(rows(), MOST_ELEMENTS + 1), dtype, None, separator, converters, quotechar='"', ndmin=1
        )
    except ValueError as error:
        cause = (
            error.__cause__ or f"('{line.strip()[:40]}') differs from the rows of {width} values; repair it"
        )
        raise BadInput(f"line {number} {cause}") from None
    return [table[name] for name, _ in dtype]
