"""Where sampled clouds wait until all files are read, since only then their order and size are known."""

import hashlib
import os
import pickle
from dataclasses import dataclass
from typing import IO

import numpy as np

from ssl3d.data.packing.layout import Item
from ssl3d.data.readers import Cloud


@dataclass(slots=True)
class SpooledCloud:
    """What stays in memory of a cloud."""

    name: str
    label: int | None
    split: str | None
    family: str
    content: bytes
    """A hash that copies of a file share."""
    points: int
    lacking: tuple[str, ...]
    """Which of `colors` and `parts` it does not have."""
    parts: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, item: Item, cloud: Cloud) -> "SpooledCloud":
        content = hashlib.sha1(b"".join(cloud[field].tobytes() for field in ("points", "centre", "scale")))
        return cls(
            item.name,
            item.label,
            item.split,
            item.family or item.name,
            content.digest(),
            len(cloud["points"]),
            tuple(field for field in ("colors", "parts") if field not in cloud),
            tuple(np.unique(cloud["parts"][cloud["parts"] >= 0]).tolist()) if "parts" in cloud else (),
        )


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.records: list[SpooledCloud] = []

    def add(self, record: SpooledCloud, cloud: Cloud) -> None:
        record.offset = self._file.seek(0, os.SEEK_END)
        pickle.dump(cloud, self._file, protocol=5)
        self.records.append(record)

    def read(self, record: SpooledCloud) -> Cloud:
        self._file.seek(record.offset)
        return pickle.load(self._file)
