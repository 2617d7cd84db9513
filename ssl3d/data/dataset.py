"""Reading a stored dataset. Every array is checked against its checksum as it is read."""

import io
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch

from ssl3d.core.errors import Damaged
from ssl3d.core.fields import FIELDS
from ssl3d.core.workspace import Workspace
from ssl3d.data.generated import GeneratedSet, with_redrawn
from ssl3d.data.info import Batch
from ssl3d.data.manifest import Manifest
from ssl3d.data.order import Order
from ssl3d.data.shards import BLOCK_CLOUDS, SHARD_BLOCKS, Block, Shard
from ssl3d.data.staging import staged
from ssl3d.data.stream import Finite, Pace, RankSlice, Stream

_INDEXES_KEPT = 8192
_FILES_KEPT_OPEN = 256
"""The most shards that stay open, as parallel file systems open slowly. A million shapes fill 245."""


class _OpenShard(io.FileIO):
    """A file that closes, without complaint, once the cache and every reading thread have let go of it."""

    def __del__(self) -> None:
        self.close()


@lru_cache(_FILES_KEPT_OPEN)
def _opened(folder: Path, file: str, reader: object) -> io.FileIO:
    """Return an open shard. Each `reader` opens it anew, since it may have been repaired."""
    return _OpenShard(folder / file)


class Dataset(Finite):
    """A dataset that is stored as shards. Pretraining reads its train split."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        manifest = Manifest.load(workspace, name)
        self.info = with_redrawn(manifest.info(name))
        self._redrawn = self.info.fields.difference(manifest.fields)
        self._generated = GeneratedSet.behind(self.info)
        self._shards = manifest.shards
        self._folder, self._remedy = workspace.dataset(name), manifest.remedy(workspace, name)
        self._index = lru_cache(_INDEXES_KEPT)(lambda shard: shard.index(self._folder, self._remedy))
        self._identity = object()
        self._copies: Path | None = None
        for shard in manifest.all_shards:
            shard.check_size(self._folder, self._remedy)

    @property
    def size(self) -> int:
        return self._count("train")

    def read(
        self, split: str, fields: Collection[str], indices: Sequence[int] | np.ndarray | None = None
    ) -> Batch:
        """Return the clouds at `indices`, in that order, or the whole split. Each block is read once."""
        self.info.require(fields)
        count = self._count(split)
        wanted = np.arange(count) if indices is None else np.asarray(indices, np.int64)
        if not ((wanted >= 0) & (wanted < count)).all():
            raise IndexError(f"The {split} split of '{self.info.name}' has {count} clouds.")
        first = self._block(split, fields, 0)
        batch = {key: np.empty((len(wanted), *first[key].shape[1:]), FIELDS[key].dtype) for key in fields}
        ascending = wanted.argsort()
        numbers, starts = np.unique(wanted[ascending] // BLOCK_CLOUDS, return_index=True)
        for number, places in zip(numbers.tolist(), np.split(ascending, starts)[1:], strict=True):
            for field, rows in self._block(split, fields, number).items():
                batch[field][places] = rows[wanted[places] % BLOCK_CLOUDS]
        return _tensors(batch)

    def blocks(self, split: str, fields: Collection[str]) -> Iterator[Batch]:
        """Yield the split in stored order, a few clouds at a time."""
        self.info.require(fields)
        return map(_tensors, self._blocks(split, fields))

    def labels(self, split: str) -> np.ndarray:
        return self.read(split, ["label"])["label"].numpy()

    def names(self, split: str) -> list[str]:
        return [name for block in self._blocks(split, ["name"]) for name in block["name"].tolist()]

    def name(self, split: str, index: int) -> str:
        return str(self._block(split, ["name"], index // BLOCK_CLOUDS)["name"][index % BLOCK_CLOUDS])

    def order(self, rank_slice: RankSlice) -> Order:
        return Order(self.size, BLOCK_CLOUDS, rank_slice.substreams, rank_slice.seed)

    def paced(
        self, rank_slice: RankSlice, pace: Pace, fields: Collection[str], device: torch.device
    ) -> Stream:
        steps = super().paced(rank_slice, pace, fields, device)

        def from_scratch() -> Stream:
            with staged(self._folder, self._shards["train"], self.info.fingerprint) as self._copies:
                try:
                    yield from steps
                finally:
                    if self._copies:  # A deleted copy frees its space only once it is closed.
                        self._copies = None
                        _opened.cache_clear()

        return from_scratch()

    def reader(self, fields: Collection[str], window: int) -> Callable[[list[int]], Batch]:
        self.info.require(fields)
        block = lru_cache(window)(partial(self._block, "train", fields))

        def read(indices: list[int]) -> Batch:
            rows = [(block(index // BLOCK_CLOUDS), index % BLOCK_CLOUDS) for index in indices]
            return _tensors({field: np.array([held[field][row] for held, row in rows]) for field in fields})

        return read

    def _count(self, split: str) -> int:
        self.info.require(split=split)
        return self.info.splits[split]

    def _blocks(self, split: str, fields: Collection[str]) -> Iterator[Block]:
        firsts = range(0, self._count(split), BLOCK_CLOUDS)
        return (self._block(split, fields, first // BLOCK_CLOUDS) for first in firsts)

    def _block(self, split: str, fields: Collection[str], number: int) -> Block:
        redrawn = self._redrawn.intersection(fields)
        stored = self._stored(split, [field for field in fields if field not in redrawn], number)
        return stored | self._drawn_again(split, redrawn, number) if redrawn else stored

    def _drawn_again(self, split: str, fields: Collection[str], number: int) -> Block:
        assert self._generated
        block = self._generated.block(split, number * BLOCK_CLOUDS, fields)
        # Another processor rounds otherwise, which moves a few points. Another torch may draw other shapes.
        moved = abs(block["points"] - self._stored(split, ["points"], number)["points"]) > 0.01
        if moved.mean() > 0.05:
            raise Damaged(
                f"This version of torch draws other shapes than '{self.info.name}' holds, so it cannot "
                f"draw their {' and '.join(fields)}. Remove {self._folder}, and generate it again."
            )
        return {field: block[field] for field in fields}

    def _stored(self, split: str, fields: Collection[str], number: int) -> Block:
        shard = self._shards[split][number // SHARD_BLOCKS]
        index, tar = self._index(shard), self._open(shard)
        return {field: shard.read(tar, index[field][number % SHARD_BLOCKS], self._remedy) for field in fields}

    def _open(self, shard: Shard) -> io.FileIO:
        if self._copies:
            with suppress(FileNotFoundError):  # It is not copied yet.
                return _opened(self._copies, shard.file, self._identity)
        try:
            return _opened(self._folder, shard.file, self._identity)
        except FileNotFoundError as error:
            raise Damaged(f"The shard {error.filename} is missing. {self._remedy}") from None


def _tensors(block: Block) -> Batch:
    return {field: torch.from_numpy(rows) for field, rows in block.items()}
