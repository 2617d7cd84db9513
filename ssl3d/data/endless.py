"""Shapes that are generated on the training device and never stored."""

from collections.abc import Collection
from functools import lru_cache

import torch

from ssl3d.core.settings import derive_seed
from ssl3d.data.generated import GeneratedSet
from ssl3d.data.info import Batch
from ssl3d.data.stream import Pace, RankSlice, Source, Stream


class Endless(Source):
    """Shapes that are generated during training, and never stored.

    Each chunk of a substream has a seed of its own. A CPU and a GPU draw different shapes from it.
    """

    def __init__(self, name: str, generated: GeneratedSet) -> None:
        self.info = generated.info(name)
        self._generator = generated.generator

    @property
    def size(self) -> None:
        return None

    def paced(
        self, rank_slice: RankSlice, pace: Pace, fields: Collection[str], device: torch.device
    ) -> Stream:
        self.info.require(fields)
        # On a GPU, launching the kernels costs more than running them, so a chunk serves several steps.
        chunk_size = 512 if device.type == "cuda" else 32
        random = torch.Generator(device)

        @lru_cache(2 * len(rank_slice.own))
        def chunk(substream: int, first: int) -> Batch:
            random.manual_seed(derive_seed(self._generator, "endless", rank_slice.seed, substream, first))
            with torch.autocast(device.type, enabled=False):
                shapes = self._generator.batch(chunk_size, random, fields)
            return {field: shapes[field] for field in fields}

        def take(substream: int, span: range) -> Batch:
            pieces = [
                (chunk(substream, first), slice(max(0, span.start - first), span.stop - first))
                for first in range(span.start - span.start % chunk_size, span.stop, chunk_size)
            ]
            return {field: torch.cat([held[field][rows] for held, rows in pieces]) for field in fields}

        return (
            [take(substream, span) if span else {} for substream in rank_slice.own]
            for span in rank_slice.spans(pace)
        )
