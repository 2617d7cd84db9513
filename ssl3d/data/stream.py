"""Endless streams of batches, which are the same on any number of ranks and after any restart."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count, islice

import torch

from ssl3d.core.errors import BadInput
from ssl3d.data.info import Batch
from ssl3d.data.order import Order

Device = torch.device | str
Stream = Generator[list[Batch], None, None]
Pace = Callable[[int], int]
"""A function that returns, for a step, the number of clouds that each substream has taken before it."""

_CLOUDS_AHEAD = 2048
_MOST_STEPS_AHEAD = 16


@dataclass(frozen=True)
class RankSlice:
    """A rank's part of a stream. A step takes a micro-batch from each substream; a rank reads its `own`."""

    seed: int
    micro_batch_size: int
    substreams: int = 1
    own: range = range(1)
    first_step: int = 0

    def spans(self, pace: Pace) -> Iterator[range]:
        """Yield the positions in a substream that each step takes."""
        return (range(pace(step), pace(step + 1)) for step in count(self.first_step))


class Source(ABC):
    """A source of the batches that a run trains on."""

    @property
    @abstractmethod
    def size(self) -> int | None:
        """The number of clouds in an epoch, or None if the source is endless."""

    def batches(self, rank_slice: RankSlice, fields: Collection[str], device: Device = "cpu") -> Stream:
        """Yield for each step a micro-batch of each own substream. The stream never ends, so close it.

        What a substream holds at a step depends neither on `rank_slice.own` nor on `rank_slice.first_step`.
        """
        return self.paced(
            rank_slice, lambda step: step * rank_slice.micro_batch_size, fields, torch.device(device)
        )

    @abstractmethod
    def paced(
        self, rank_slice: RankSlice, pace: Pace, fields: Collection[str], device: torch.device
    ) -> Stream:
        """Yield `batches` of the sizes that `pace` sets. A batch of no clouds has no keys."""


class Finite(Source):
    """A source that goes through its clouds once in each epoch."""

    @abstractmethod
    def order(self, rank_slice: RankSlice) -> Order: ...

    @abstractmethod
    def reader(self, fields: Collection[str], window: int) -> Callable[[list[int]], Batch]:
        """Return one substream's function from indices to clouds. Those stay in `window` blocks at a time."""

    def paced(
        self, rank_slice: RankSlice, pace: Pace, fields: Collection[str], device: torch.device
    ) -> Stream:
        order = self.order(rank_slice)
        substreams = [
            (self.reader(fields, order.window), order.indices(substream, pace(rank_slice.first_step)))
            for substream in rank_slice.own
        ]
        steps = (
            [read(list(islice(indices, len(span)))) if span else {} for read, indices in substreams]
            for span in rank_slice.spans(pace)
        )
        ahead = _CLOUDS_AHEAD // (rank_slice.micro_batch_size * len(substreams))
        return _read_ahead(steps, min(max(2, ahead), _MOST_STEPS_AHEAD), device)


def _read_ahead(steps: Iterator[list[Batch]], depth: int, device: torch.device) -> Stream:
    """Read in a thread, and copy to `device` in the caller's, which alone may use its CUDA stream."""
    gpu = torch.empty(0, device=device).device if device.type == "cuda" else None

    def read() -> list[Batch]:
        batches = next(steps)
        if gpu is None:
            return batches
        # Or pinning would open a context on the first GPU, whichever rank this is.
        torch.cuda.set_device(gpu)
        return [{key: rows.pin_memory() for key, rows in batch.items()} for batch in batches]

    thread = ThreadPoolExecutor(1, "ssl3d-reader")
    try:
        coming = deque(thread.submit(read) for _ in range(depth))
        while True:
            batches = coming.popleft().result()
            coming.append(thread.submit(read))
            yield [
                {key: rows.to(device, non_blocking=gpu is not None) for key, rows in batch.items()}
                for batch in batches
            ]
    finally:
        thread.shutdown(cancel_futures=True)


class InMemory(Finite):
    """Tensors of any keys with one row for each cloud, shuffled as a whole."""

    def __init__(self, batch: Batch) -> None:
        self._batch = {key: rows.cpu() for key, rows in batch.items()}
        (self._size,) = {len(rows) for rows in batch.values()}
        if not self._size:
            raise BadInput("There are no clouds to train on. Choose a larger part of the dataset.")

    @property
    def size(self) -> int:
        return self._size

    def order(self, rank_slice: RankSlice) -> Order:
        return Order(self.size, self.size, rank_slice.substreams, rank_slice.seed)

    def reader(self, fields: Collection[str], window: int) -> Callable[[list[int]], Batch]:
        return lambda indices: {field: self._batch[field][indices] for field in fields}
