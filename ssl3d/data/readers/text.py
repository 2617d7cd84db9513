"""The text of a file, and the numbers in it."""

import io
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import webencodings

from ssl3d.core.errors import BadInput

_LONGEST_LINE = 2**26
NO_VALUES = ["", "NA", "N/A", "n/a", "na", "NULL", "null", "None", "none", "-nan(ind)", "1.#QNAN", "1.#QNAN0"]
NO_VALUES += ["-1.#IND", "-1.#IND00", "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?"]


def read_blocks(path: Path, start: int = 0) -> Iterator[str]:
    """Yield many whole lines at a time, from byte `start` on. The text is UTF-8, or what its BOM says."""
    rest, line_ends = "", io.IncrementalNewlineDecoder(None, translate=True)
    with path.open("rb") as file:
        file.seek(start)
        for chunk in webencodings.iter_decode(iter(partial(file.read, 2**19), b""), "utf-8")[0]:
            block, end, rest = (rest + line_ends.decode(chunk)).rpartition("\n")
            if len(rest) > _LONGEST_LINE:
                raise BadInput(f"it has a line longer than the limit of {_LONGEST_LINE >> 20} MiB")
            if end:
                yield block
    yield rest


def single_blanks(text: str) -> str:
    """Return `text` with one blank between a line's words. A regular expression is several times slower."""
    text = text.replace("\t", " ").replace("\xa0", " ")
    codes = np.frombuffer(f"\n{text}\n".encode(), np.uint8)
    if not ((gaps := codes <= ord(" "))[1:] & gaps[:-1]).any():
        return text
    codes = codes[1:][(codes[1:] != ord(" ")) | ~gaps[:-1]]
    return codes[:-1][(codes[:-1] != ord(" ")) | (codes[1:] != ord("\n"))].tobytes().decode()


def read_records(path: Path, start: int = 0) -> str:
    """Return the text without comments, empty lines and spare blanks, and with Windows' nan(ind) as nan."""
    comment = re.compile(r"#(?<!1\.#).*")  # In 1.#QNAN, the mark starts no comment.
    text = "\n".join(single_blanks(comment.sub("", block)) for block in read_blocks(path, start))
    return re.sub("\n\n+", "\n", text).replace("nan(ind)", "nan").strip(" \n\0\x1a")


def parse_table(text: str, separator: str, decimal: str, width: int, used: Sequence[int]) -> np.ndarray:
    """Return the numbers (N, len(used)) in some of `width` columns. A bad row raises Arrow's `ValueError`."""
    from pyarrow import BufferOutputStream, csv

    types = {str(place): "float64" for place in used}
    layout = csv.ReadOptions(column_names=list(map(str, range(width))), use_threads=False, block_size=2**27)
    numbers = csv.ConvertOptions(
        column_types=types, include_columns=types, null_values=NO_VALUES, decimal_point=decimal
    )
    rows = BufferOutputStream()
    rows.write(f"{text}\n".encode())
    reader = csv.open_csv(rows.getvalue(), layout, csv.ParseOptions(delimiter=separator), numbers)
    batches = [batch.to_tensor(null_to_nan=True) for batch in reader]
    return np.concatenate([np.empty((0, len(used))), *batches])


def parse_records(records: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers in lines of any length, and `bounds`: line i holds `numbers[bounds[i]:bounds[i+1]]`.

    The numbers are doubles, since float32 would round survey coordinates. Reading stops at the first line
    that does not start with a number.
    """
    records = re.split(r"\n(?![-+.\d]|(?i:nan|inf))", records, maxsplit=1)[0]
    numbers, starts_line = [np.empty(0)], [np.array([True])]
    for block in re.findall(r"(?s).{1,500000}[^\n]*\n", f"{records}\n"):
        try:
            numbers.append(parse_table(block.replace(" ", "\n"), " ", ".", 1, [0]).ravel())
        except ValueError as error:
            word = str(error).rpartition("invalid value ")[2].strip("'")
            raise BadInput(f"it has {word[:40]!r} where a number belongs") from None
        codes = np.frombuffer(block.encode(), np.uint8)
        starts_line.append(codes[np.flatnonzero(codes <= ord(" "))] == ord("\n"))
    return np.concatenate(numbers), np.flatnonzero(np.concatenate(starts_line))


def list_sizes(numbers: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return the sizes with which the lists at `places` start.

    A negative, fractional or huge size becomes one that cannot fit, so that the caller refuses its row.
    """
    sizes = numbers.take(places, mode="clip")
    return np.where(sizes == sizes.round().clip(0, len(numbers)), sizes, len(numbers)).astype(int)


def take_lists(numbers: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of the lists at `places`, one list after another, and the lists' sizes."""
    sizes = numbers[places].astype(int)
    return numbers[np.repeat(places + 1 + sizes - sizes.cumsum(), sizes) + np.arange(sizes.sum())], sizes
