"""Point tables in text, as scanners, scripts and spreadsheets write them."""

import re
from collections.abc import Iterator
from itertools import compress, count, islice
from pathlib import Path

import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.data.readers import headers
from ssl3d.data.readers.columns import NAME_THEM, find_roles, from_named, from_unnamed, is_filled
from ssl3d.data.readers.headers import COMMENT, NO_VALUE, NUMBER, REMARK
from ssl3d.data.readers.shape import MOST_ELEMENTS, Shape, check_complete, check_count
from ssl3d.data.readers.text import read_blocks, split_lines

_CONVENTIONS = {
    (".pts", 4): "x y z intensity",
    (".pts", 7): "x y z intensity r g b",
    (".pts", 10): "x y z intensity r g b nx ny nz",
    (".xyzn", 6): "x y z nx ny nz",
    (".xyzrgb", 6): "x y z r g b",
}


def read_table(path: Path, names: list[str]) -> Shape:
    """Read a table, whose columns have `names`, else its header's, else those of its format's convention."""
    head, suffix = list(islice(split_lines(read_blocks(path)), 200)), path.suffix.lower()
    announced = int(head[0]) if suffix == ".pts" and head[0].strip().isdecimal() else 0
    check_count(announced, "points")
    separator, typical = headers.typical_row(head)
    header, start = headers.find_header(head, separator, typical)
    usual = _CONVENTIONS.get((suffix, len(typical)), "").split()
    names = names or headers.header_names(header, typical) or usual
    # A column of text is left out, whatever its name, and so is the index that pandas writes first.
    used = {place for place, cell in enumerate(typical) if NUMBER.fullmatch(cell) or NO_VALUE.fullmatch(cell)}
    if names:
        used = {place for role, place in find_roles(tuple(names)).items() if place in used or role in "xyz"}
    elif head[0].startswith(",0,1,2"):
        used.remove(0)
    sample, numbers = "\n".join(head[start:]), list(filter(NUMBER.fullmatch, typical))
    comma = _has_decimal_commas(sample, separator, numbers)
    # The counter follows NumPy through the lines, to name the one that it refuses.
    counter, blocks = count(start + 1), _plain_rows(path, separator, comma, head[:start])
    rows = compress(islice(split_lines(blocks), start, start + MOST_ELEMENTS + 1), counter)
    dtype = np.dtype([(str(place), float if place in used else "U1") for place in range(len(typical))])
    try:
        table = np.loadtxt(rows, dtype, None, separator, quotechar='"', ndmin=1)
    except ValueError:
        line = next(islice(split_lines(read_blocks(path)), (number := next(counter) - 1) - 1, None), "")
        raise BadInput(
            f"line {number} ('{line.strip()[:60]}') is not a row of {len(typical)} values like the others, "
            f"with numbers like -1234{',' if comma else '.'}5 and no thousands separators"
        ) from None
    columns = [table[name] for name in dtype.names or ()]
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
    if grouped and len(found) < 3 * len(re.findall(r"\d.*", sample)):
        raise BadInput(f"'{found[0]}' may be thousands or decimals; save it with decimal points only")
    return True


def _plain_rows(path: Path, separator: str | None, comma: bool, above: list[str]) -> Iterator[str]:
    """Yield blocks of the table as NumPy reads it: with decimal points, `nan`, and other lines emptied."""
    # Joined files repeat their header, or their number of points.
    repeats = [r"\d++", *(re.escape(line.strip()) for line in above if len(line) < 10_000)] if above else []
    no_row = "|".join([r'[ \t\x1a;,|"]*+', f"{COMMENT.pattern}.*", *repeats])
    gap, pad, filled = (re.escape(separator), '[ "]*+', "") if separator else (r" \t", '"?', r"(?=\S)")
    # A cell without a value. The first look-ahead passes quickly over numbers and emptied lines.
    no_value = rf"([{gap}\n])(?![-\d](?!1?\.#|n)|(?<=\n)\n){filled}{pad}{NO_VALUE.pattern}{pad}(?=[{gap}\n])"
    digits, ends = b"0123456789+-.eE" + b"," * comma, f"\n{separator or ' '}".encode()
    kinds = bytes.maketrans(digits + ends, b"0" * len(digits) + b",,")
    for block in read_blocks(path):
        # Most blocks have nothing but numbers between single separators, which is quick to tell.
        marks = (text := f"\n{block}\n").encode().translate(kinds)
        if marks.translate(None, b"0,") or b",," in marks or (above and re.search(r"\n\d++\n", text)):
            text = REMARK.sub("", text.replace("−", "-"))
            text = re.sub(no_value, r"\1nan", re.sub(rf"\n[ \t]*+(?:{no_row})[ \t]*+(?=\n)", "\n", text))
            text = re.sub(rf'([{gap}\n]) +"', r'\1"', text) if separator and ' "' in text else text
        if comma:  # A point among decimal commas may group thousands, so it must not parse.
            text = re.sub(r',(?=\d[-+\deE]*")' if separator == "," else ",", ".", text.replace(".", "!"))
        yield text[1:-1]
