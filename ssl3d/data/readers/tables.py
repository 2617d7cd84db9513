"""Point tables in text, as scanners, scripts and spreadsheets write them. Arrow splits them."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.data.readers import headers
from ssl3d.data.readers.checks import check_complete, check_count
from ssl3d.data.readers.columns import NAME_THEM, find_roles, from_named, from_unnamed, is_filled
from ssl3d.data.readers.headers import COMMENT, NUMBER, REMARK, cells, kinds
from ssl3d.data.readers.text import parse_table, read_blocks, single_blanks
from ssl3d.data.shapes.shape import Shape

_MOST_COLUMNS = 512
_THREE_NUMBERS = re.compile(r"(\D*+\d++){3}")
_CONVENTIONS = {
    (".pts", 4): "x y z intensity",
    (".pts", 7): "x y z intensity r g b",
    (".pts", 10): "x y z intensity r g b nx ny nz",
    (".xyzn", 6): "x y z nx ny nz",
    (".xyzrgb", 6): "x y z r g b",
}


def read_table(path: Path, names: list[str]) -> Shape:
    """Read a table. Its columns are named by `names`, else by its header, else by its format's convention."""
    lines = (line for block in read_blocks(path) for line in block.split("\n", 200))
    head, suffix = [line[:10_000].replace("−", "-") for line in islice(lines, 200)], path.suffix.lower()
    announced = int(head[0]) if suffix == ".pts" and head[0].strip().isdecimal() else 0
    check_count(announced, "points")
    middle, separator = _middle_row(head)
    if len((row := kinds(middle, separator)).replace("T", "")) < 3:
        raise BadInput("it has no rows of three plain numbers x, y, z")
    if len(row) > _MOST_COLUMNS:
        raise BadInput(f"it has over {_MOST_COLUMNS} columns; save one point a row")
    header, start = headers.find_header(head, separator, row)
    if not (names or header):
        headers.check_unnamed(head, start, separator, row)
    names = names or header or _CONVENTIONS.get((suffix, len(row)), "").split()
    roles, sample = find_roles(tuple(names[: len(row)])), "\n".join(head[start:])
    # Text is left out, unless it stands for a coordinate, and so is the index that pandas writes first.
    indexed = start > 0 and head[0].startswith(separator.join(["", *"012"]))
    places = roles.values() if names else range(indexed, len(row))
    used = [place for place in places if row[place] != "T" or place in map(roles.get, "xyz")]
    blocks = _plain_rows(path, head[:start], separator)
    table = _split(blocks, separator, _decimal_mark(sample, middle, separator), len(row), used)
    check_complete(min(len(table), announced), announced, "points")
    if names:
        columns = dict(zip(used, table.T, strict=True))
        shape = from_named(names, [columns.get(place, np.array("")) for place in range(len(row))])
    else:
        filled = list(map(is_filled, table.T))
        shape = from_unnamed(table if all(filled) else table[:, filled])
    # 0,5,1,25,2,75 is three numbers with decimal commas, or six, unless it ends in plain colours.
    spare = separator == "," and row.count("N") > max(5, len(names))
    whole = spare and not re.search(r'(?m)[."]|^[^,\n]*,-', sample)
    if whole and (shape.colors is None or re.search(r",0\d|-0,", sample)):
        raise BadInput(f"its commas may separate columns or decimals; use decimal points, or {NAME_THEM}")
    return shape


def _middle_row(head: list[str]) -> tuple[str, str]:
    """Return the middle row, which is neither a title nor a total, and its separator.

    The separator is a semicolon, tab or bar that follows a digit. Without one, it is the blank if blanks part
    three numbers, and otherwise the comma.
    """
    rows = [line for line in filter(_THREE_NUMBERS.match, head) if not COMMENT.match(line)] or [""]
    mark = re.search(r'\d[" ]*([;\t|]).+\1', middle := REMARK.sub("", rows[len(rows) // 2]))
    blanks = kinds(middle, " ").count("N") >= 3 and " , " not in middle
    return middle, mark[1] if mark else " " if blanks else ","


def _decimal_mark(sample: str, middle: str, separator: str) -> str:
    """Return the decimal mark. It is a comma if numbers hold one, unless the `middle` row has a point."""
    if "." in "".join(filter(NUMBER.fullmatch, cells(middle, separator))):
        return "."
    commas = re.findall(r'(?<=")-?\d+,\d+(?=[eE"])' if separator == "," else r"(?<!\d)\d+,\d+", sample)
    # Where every coordinate has such a comma, both readings give the same shape.
    grouped = separator != ";" and all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", number) for number in commas)
    if commas and grouped and len(commas) < 3 * len(re.findall(r"\d.*", sample)):
        raise BadInput(f"'{commas[0]}' may be thousands or decimals; save it with decimal points only")
    return "," if commas else "."


def _plain_rows(path: Path, above: list[str], separator: str) -> Iterator[str]:
    """Yield the file in blocks without padding. Comments and repeats of the lines `above` become empty."""
    # Joined files repeat their header, or their number of points.
    repeats = [r" *\d++" if line.strip().isdecimal() else re.escape(line.rstrip()) for line in above]
    no_row = "|".join([rf'(?![-\d])(?:[\x1a\t ;,|"]*+|{COMMENT.pattern}.*)', *filter(None, repeats)])
    for block in read_blocks(path):
        block = re.sub(rf"\n(?:{no_row})[ \t]*+(?=\n)", "\n", f"\n{block}\n".replace("−", "-"))[1:-1]
        block = REMARK.sub("", block) if "#" in block else block
        if separator == " ":
            yield single_blanks(block)
        else:
            yield re.sub(rf" (?<=[{separator}] ) *+(?!-?\d)", "", block) if " " in block else block


def _split(blocks: Iterator[str], separator: str, decimal: str, width: int, used: list[int]) -> np.ndarray:
    """Return the numbers (N, len(used)) in the `used` columns, or name the first line that is no row."""
    values, first = bytearray(), 1
    for block in blocks:
        try:
            table = parse_table(block, separator, decimal, width, used)
        except ValueError as error:
            filled = [(number, line) for number, line in enumerate(block.split("\n"), first) if line]
            number, line = filled[int(re.findall(r"Row #(\d+)", str(error))[0]) - 1]
            raise BadInput(
                f"line {number} ({line[:60]!r}) is not a row of {width} values like the others, "
                f"with numbers like -1234{decimal}5 and no thousands separators"
            ) from None
        quoted = block.split("\n") if '"' in block else []
        if sum(line.count(separator) >= width - 1 for line in quoted) > len(table):
            raise BadInput("a quotation mark stays open over several rows; close or remove it")
        values += table.tobytes()
        first += block.count("\n") + 1
    return np.frombuffer(values).reshape(-1, len(used))
