"""One shard: a WebDataset tar of blocks, and beside it an index of where each array lies.

A WebDataset sample is a block of clouds, with one `.npy` member for each field. The index lets a reader
fetch and check any member alone, which makes shuffling and resuming cheap.
"""

import hashlib
import io
import os
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np
from webdataset import TarWriter

from ssl3d.core.errors import Damaged
from ssl3d.core.files import atomically, read_document, write_document
from ssl3d.core.settings import digest

FORMAT = 1
BLOCK_CLOUDS = 32
SHARD_BLOCKS = 128
SHARD_CLOUDS = BLOCK_CLOUDS * SHARD_BLOCKS

Block = dict[str, np.ndarray]
Index = dict[str, np.ndarray]
"""For each field, the offset, length and CRC-32 of its member in every block: (blocks, 3)."""


@dataclass(frozen=True)
class Shard:
    """A shard as the manifest lists it. Its methods raise `Damaged`, with the sentence `remedy`."""

    file: str
    clouds: int
    size: int
    sha256: str

    @classmethod
    def recorded_at(cls, path: Path) -> "Shard":
        """Return what the index says of the tar at `path`. Being written last, it marks a whole shard."""
        return cls(**read_sealed(path.with_suffix(".json"), remedy="")["shard"])

    def check_size(self, folder: Path, remedy: str) -> None:
        path = folder / self.file
        try:
            size = path.stat().st_size
        except FileNotFoundError:
            raise Damaged(f"The shard {path} is missing. {remedy}") from None
        if size != self.size:
            raise Damaged(f"The shard {path} has {size:,} bytes instead of {self.size:,}. {remedy}")

    def verify(self, folder: Path, remedy: str) -> None:
        """Check every byte."""
        self.check_size(folder, remedy)
        self.index(folder, remedy)
        if _sha256(folder / self.file) != self.sha256:
            raise self._altered(folder, remedy)

    def index(self, folder: Path, remedy: str) -> Index:
        document = read_sealed((folder / self.file).with_suffix(".json"), remedy)
        if document["shard"] != asdict(self):
            raise self._altered(folder, remedy)
        return {field: np.array(members) for field, members in document["members"].items()}

    def read(self, tar: FileIO, member: np.ndarray, remedy: str) -> np.ndarray:
        """Return the array that `member`, a row of the index, points to in the open `tar`."""
        offset, length, checksum = member.tolist()
        data = os.pread(tar.fileno(), length, offset)
        if zlib.crc32(data) != checksum:
            raise self._altered(Path(str(tar.name)).parent, remedy)
        return np.load(io.BytesIO(data), allow_pickle=False)

    def _altered(self, folder: Path, remedy: str) -> Damaged:
        return Damaged(f"The shard {folder / self.file} was altered. {remedy}")


def shard_file(split: str, number: int) -> str:
    return f"{split}-{number:06d}.tar"


def write_shard(path: Path, blocks: Iterable[Block]) -> Shard:
    """Store blocks, of which all but a split's last are full. The same blocks give the same bytes."""
    clouds = 0
    with atomically(path) as scratch:
        with scratch.open("wb") as file, TarWriter(file, mtime=0) as writer:
            for number, block in enumerate(blocks):
                writer.write({"__key__": f"{number:03d}"} | {f"{field}.npy": block[field] for field in block})
                clouds += len(block["points"])
        shard = Shard(path.name, clouds, scratch.stat().st_size, _sha256(scratch))
        members = _locate_members(scratch)
    write_sealed(path.with_suffix(".json"), {"shard": asdict(shard), "members": members})
    return shard


def _locate_members(path: Path) -> dict[str, list[list[int]]]:
    members = defaultdict(list)
    with path.open("rb") as file:
        for member in tarfile.TarFile(fileobj=file).getmembers():
            file.seek(member.offset_data)
            checksum = zlib.crc32(file.read(member.size))
            members[member.name.split(".")[1]].append([member.offset_data, member.size, checksum])
    return members


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_sealed(path: Path, document: Mapping[str, Any]) -> None:
    """Store a document with its own hash, since a changed digit still leaves valid JSON."""
    write_document(path, {"seal": digest(document), **document}, version=FORMAT)


def read_sealed(path: Path, remedy: str) -> dict[str, Any]:
    try:
        document = read_document(path, version=FORMAT, remedy=remedy)
    except FileNotFoundError:
        raise Damaged(f"{path} is missing. {remedy}") from None
    if document.pop("seal", None) != digest(document):
        raise Damaged(f"{path} is damaged. {remedy}")
    return document
