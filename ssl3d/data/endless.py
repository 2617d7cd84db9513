"""Shapes that are generated on the training device and never stored."""

from collections.abc import Collection
from functools import lru_cache

import torch

from ssl3d.core.settings import derive_seed
from ssl3d.data.info import Batch
from ssl3d.data.recipe import Recipe
from ssl3d.data.stream import Pace, Share, Source, Stream


class Endless(Source):
    """Each chunk of a lane has a seed of its own. A CPU and a GPU draw different shapes from it."""

    def __init__(self, name: str, recipe: Recipe) -> None:
        self.info = recipe.info(name)
        self._generator = recipe.generator

    @property
    def size(self) -> None:
        return None

    def paced(self, share: Share, pace: Pace, fields: Collection[str], device: torch.device) -> Stream:
        self.info.require(fields)
        # On a GPU, launching the kernels costs more than running them, so a chunk serves several steps.
        chunk_size = 512 if device.type == "cuda" else 32
        random = torch.Generator(device)

        @lru_cache(2 * len(share.own))
        def chunk(lane: int, first: int) -> Batch:
            random.manual_seed(derive_seed(self._generator, "endless", share.seed, lane, first))
            with torch.autocast(device.type, enabled=False):
                shapes = self._generator.batch(chunk_size, random)
            return {field: shapes[field] for field in fields}

        def take(lane: int, span: range) -> Batch:
            pieces = [
                (chunk(lane, first), slice(max(0, span.start - first), span.stop - first))
                for first in range(span.start - span.start % chunk_size, span.stop, chunk_size)
            ]
            return {field: torch.cat([held[field][rows] for held, rows in pieces]) for field in fields}

        return ([take(lane, span) if span else {} for lane in share.own] for span in share.spans(pace))
