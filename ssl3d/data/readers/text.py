"""The text of a file."""

import io
import re
from collections.abc import Iterator
from functools import partial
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
    """Return the text without comments, empty lines, spare blanks, and Windows' own word for NaN."""
    text = "\n".join(single_blanks(re.sub("#.*", "", block)) for block in read_blocks(path, start))
    return re.sub("\n\n+", "\n", text).replace("nan(ind)", "nan").strip("\n\0\x1a")
