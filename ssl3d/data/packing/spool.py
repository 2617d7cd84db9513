"""Where sampled clouds wait until all files are read, and where a later pack finds them again."""

import json
import os
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.numpy

from ssl3d.core.errors import Damaged
from ssl3d.core.fields import OPTIONAL_PER_POINT
from ssl3d.core.locks import locked
from ssl3d.data.packing.layout import Item
from ssl3d.data.readers import Cloud
from ssl3d.data.readers.clouds import Findings


@dataclass(slots=True)
class SpooledCloud:
    """This record of a cloud stays in memory, while its arrays wait in the spool."""

    name: str
    label: int | None
    split: str | None
    family: str
    signature: list[float]
    """This is the signature of its shape, or of the scan that it was cut from."""
    frame: str
    points: int
    fields: list[str]
    """The cloud has these optional fields."""
    parts: list[int]
    offset: int = 0
    length: int = 0
    checksum: int = 0

    @classmethod
    def of(cls, item: Item, cloud: Cloud, signature: list[float]) -> "SpooledCloud":
        return cls(
            item.name,
            item.label,
            item.split,
            item.family or item.name,
            signature,
            frame_key(cloud["centre"], cloud["scale"]),
            len(cloud["points"]),
            [field for field in OPTIONAL_PER_POINT if field in cloud],
            np.unique(cloud["parts"][cloud["parts"] >= 0]).tolist() if "parts" in cloud else [],
        )


def frame_key(centre: np.ndarray, scale: np.ndarray) -> str:
    """Return a key that tells a stored cloud from all others, whatever its name."""
    return " ".join(f"{value:.10g}" for value in (*centre.tolist(), scale.item()))


class Spool:
    """A spool is a file of clouds with an index. A source file is indexed once all its clouds are in."""

    def __init__(self, clouds: IO[bytes], index: IO[str]) -> None:
        self._clouds, self._index = clouds, index
        self.files: dict[str, tuple[list[SpooledCloud], Findings]] = {}
        """Each source file's key leads to its clouds and findings."""

    @classmethod
    @contextmanager
    def open(cls, folder: Path, keys: Collection[str]) -> Iterator["Spool"]:
        """Yield the spool in `folder`, with what it holds of the source files that have these `keys`."""
        with (
            locked(folder),
            (folder / "clouds").open("a+b") as clouds,
            (folder / "index.jsonl").open("a+", buffering=1, errors="replace") as index,
        ):
            spool = cls(clouds, index)
            spool._load(keys)
            yield spool

    def _load(self, keys: Collection[str]) -> None:
        size = self._clouds.seek(0, os.SEEK_END)
        self._index.seek(0)
        for line in self._index:
            with suppress(ValueError, TypeError):  # A kill can cut a line short.
                key, rows, findings = json.loads(line)
                records = [SpooledCloud(*row) for row in rows]
                if key in keys and all(record.offset + record.length <= size for record in records):
                    self.files[key] = records, Findings(**findings)
        self._index.write("\n")
        if 2 * sum(record.length for records, _ in self.files.values() for record in records) < size:
            self._compact()

    def _compact(self) -> None:
        """Move the clouds that are still wanted to the front. The index is empty meanwhile."""
        self._index.truncate(0)
        end, wanted = 0, (record for records, _ in self.files.values() for record in records)
        with Path(self._clouds.name).open("r+b") as file:
            for record in sorted(wanted, key=lambda record: record.offset):
                file.write(os.pread(file.fileno(), record.length, record.offset))
                record.offset, end = end, end + record.length
            file.truncate()
        for key, (records, findings) in list(self.files.items()):
            self.finish(key, records, findings)

    def add(self, record: SpooledCloud, cloud: Cloud) -> None:
        content = safetensors.numpy.save({field: np.asarray(cloud[field], order="C") for field in cloud})
        record.offset, record.length = self._clouds.seek(0, os.SEEK_END), len(content)
        record.checksum = zlib.crc32(content)
        self._clouds.write(content)
        self._clouds.flush()

    def finish(self, key: str, records: list[SpooledCloud], findings: Findings) -> None:
        self.files[key] = records, findings
        rows: list[Any] = [[getattr(record, name) for name in record.__slots__] for record in records]
        self._index.write(json.dumps([key, rows, asdict(findings)]) + "\n")

    def read(self, record: SpooledCloud) -> Cloud:
        content = os.pread(self._clouds.fileno(), record.length, record.offset)
        if zlib.crc32(content) != record.checksum:
            self.clear()
            raise Damaged(f"The clouds kept in {self._clouds.name} were damaged, and are gone. Pack again.")
        return safetensors.numpy.load(content)

    def clear(self) -> None:
        self._index.truncate(0)
        self._clouds.truncate(0)
