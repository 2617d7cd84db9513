"""The lines of a text file, and the numbers in them."""

import io
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import webencodings

from ssl3d.core.errors import BadInput

_LONGEST_LINE = 2**26


def read_blocks(path: Path, start: int = 0) -> Iterator[str]:
    """Yield many whole lines at a time, from byte `start` on. The text is UTF-8, or what its BOM says."""
    rest, line_ends = "", io.IncrementalNewlineDecoder(None, translate=True)
    with path.open("rb") as file:
        file.seek(start)
        for chunk in webencodings.iter_decode(iter(partial(file.read, 2**20), b""), "utf-8")[0]:
            block, end, rest = (rest + line_ends.decode(chunk)).rpartition("\n")
            if len(rest) > _LONGEST_LINE:
                raise BadInput(f"it has a line longer than the limit of {_LONGEST_LINE >> 20} MiB")
            if end:
                yield block
    yield rest


def split_lines(blocks: Iterable[str]) -> Iterator[str]:
    return chain.from_iterable(block.split("\n") for block in blocks)


def read_lines(path: Path, start: int = 0) -> Iterator[str]:
    """Yield each line that has anything before a #. Programs for Windows have their own word for NaN."""
    blocks = (block.replace("nan(ind)", "nan") for block in read_blocks(path, start))
    return (line for line in split_lines(blocks) if line.lstrip()[:1] not in "#")


def read_words(path: Path) -> Iterator[list[str]]:
    return (line.partition("#")[0].split() for line in read_lines(path))


def parse_numbers(lines: Iterable[str], columns: Sequence[int], dtype: type = float) -> np.ndarray:
    """Return columns that blanks separate. They are doubles, since float32 would round survey coordinates."""
    return np.loadtxt(lines, dtype, usecols=columns, ndmin=2).reshape(-1, len(columns))


def parse_lists(lines: list[str], column: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return the values and the lengths of the lists of integers that start at `column`, length first."""
    rows, sizes = np.array(lines, object), parse_numbers(lines, [column], np.int32)[:, 0]
    if sizes.min(initial=0) < 0 or sizes.sum() > sum(map(len, lines)):
        raise BadInput("a face has fewer corners than it announces; copy or export it again")
    values, starts = np.empty(sizes.sum(), np.int64), sizes.cumsum() - sizes
    for size in np.unique(sizes[sizes > 0]):
        own, places = sizes == size, np.arange(size)
        values[starts[own, None] + places] = parse_numbers(
            rows[own], (column + 1 + places).tolist(), np.int64
        )
    return values, sizes
