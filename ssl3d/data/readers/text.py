"""The lines of a text file."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import webencodings

from ssl3d.core.errors import BadInput

_LONGEST_LINE = 2**26


def read_lines(path: Path) -> Iterator[str]:
    """Yield the lines with their ends. The text is UTF-8, or what its byte-order mark says."""
    rest = ""
    with path.open("rb") as file:
        for chunk in webencodings.iter_decode(iter(partial(file.read, 2**20), b""), "utf-8")[0]:
            *lines, rest = (rest + chunk).splitlines(keepends=True)
            if len(rest) > _LONGEST_LINE:
                raise BadInput(f"it has a line longer than the limit of {_LONGEST_LINE >> 20} MiB")
            yield from lines
    yield rest


def read_words(path: Path) -> Iterator[list[str]]:
    """Yield the words of each line that has any before a #."""
    return filter(None, (line.partition("#")[0].split() for line in read_lines(path)))
