"""The lines above a table's points: titles, comments and the header."""

import csv
import re
from itertools import takewhile

from ssl3d.core.errors import BadInput
from ssl3d.data.readers.columns import NAME_THEM, find_roles, has_axes
from ssl3d.data.readers.text import NO_VALUES

COMMENT = re.compile(r"[ \t]*(?:#(?![A-Z/0]{3,}[!?,;\s])|//|%|```)")  # but not a spreadsheet's #N/A
REMARK = re.compile(r"#(?<= #)(?!\d|[A-Z/0]{3,}[!?,;\s]).*")  # It ends a row, unlike a name: Pole #2.
# Grouped digits, accountants' signs and numbers that share a cell count, so that they are refused by line.
NUMBER = re.compile(
    r"(?i)[-+(]?((\d++([.,'’\s]\d{3})*([.,]\d+|\.)?|[.,]\d+)([ed][-+]?\d+)?[-)]?|nan|inf)"
    r"|-?[\d.,]+( +-?[\d.,]+){2,}"
)


def cells(line: str, separator: str) -> list[str]:
    line = " ".join(line.split()) if separator == " " else line
    row = next(csv.reader([REMARK.sub("", line).strip(" ")], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in row]


def kinds(line: str, separator: str) -> str:
    """Return a letter for each cell: N for a number, T for text, and - for no value. A comment has none."""
    row = [] if COMMENT.match(line) else cells(line, separator)
    return "".join("N" if NUMBER.fullmatch(cell) else "-" if cell in NO_VALUES else "T" for cell in row)


def find_header(head: list[str], separator: str, row: str) -> tuple[list[str], int]:
    """Return the header's names, if a line names x, y and z, and the index of the first point's line.

    `row` is the `kinds` of a point's line. A damaged line can be the first point, so that it is refused later
    and not skipped as a title.
    """
    header, start = list[str](), None
    counting = list(map(str, range(len(row))))  # pandas heads unnamed columns with 0, 1, 2.
    counted = head[0].split(separator) in (counting, ["", *counting[:-1]])
    first = int(counted and bool({".", ","} & set("".join(head)) - {separator}))
    for index, line in enumerate(head[first:], first):
        if (own := kinds(line, separator)) == row:
            break
        if not header and (header := _names(line, separator, row)):
            start = None
        elif start is None and (own.startswith("NN") or (own.count("N") >= 2 and len(own) == len(row))):
            start = index
    return header, index if start is None else start


def _names(line: str, separator: str, row: str) -> list[str]:
    """Return the names in a header line, without a comment mark, a lead-in like `Columns:` or units."""
    bare = re.sub(r"^[#/%]*(\s*\w+: )?|\s?(\([^()]*\)|\[[^][]*\])", "", line).strip(" ")
    names = names if len(names := cells(bare, separator)) > 1 else re.split(r"[\s,;]+", bare)
    if any(names[len(row) :]):  # Where a name has a blank in it, only those before it have their places.
        names = list(takewhile(lambda name: find_roles((name,)), names))
        return names if len(names) <= len(row) and has_axes(names) else []
    return names[: len(row)] if len(names) >= len(row.rstrip("-")) and has_axes(names) else []


def check_unnamed(head: list[str], start: int, separator: str, row: str) -> None:
    """Refuse a table without names unless its coordinates plainly come first, or after a point's name."""
    for line in head[:start]:
        names, own = cells(line, separator), kinds(line, separator)
        axes = [place for role, place in find_roles(tuple(names)).items() if role in "xyz"]
        doubt = row.count("N") > 3
        if own and len(axes) == 3 and (doubt or axes != sorted(axes)):
            raise BadInput(f"its header names {len(names)} columns, its rows have {len(row)}; {NAME_THEM}")
        if re.fullmatch("[-T]T+-*", own) and len(own.rstrip("-")) == len(row.rstrip("-")):
            if {"lat", "latitude"} & {name.lower() for name in names}:
                raise BadInput("it holds latitudes and longitudes; project them to metres first")
            if axes or doubt:
                raise BadInput(f"its header ({', '.join(names)[:80]}) has no x, y and z; {NAME_THEM}")
    if not re.match("-*T?[-N]{3}" if "T" in kinds(head[start], separator) else "[-N]{3}", row):
        raise BadInput(f"its first columns are not plain numbers; {NAME_THEM}")
