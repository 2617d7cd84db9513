"""Which clouds a substream reads, in which order.

Each epoch puts the blocks in a new order and cuts that row of clouds into one stretch for each substream,
so a rank reads only its own blocks. A substream shuffles the clouds of a few blocks at a time, a window.
Every shuffle has a seed of its own, so any position is found without replaying what came before.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np

from ssl3d.core.settings import derive_seed


@dataclass(frozen=True)
class Order:
    size: int
    block_clouds: int
    substreams: int
    seed: int

    @property
    def window(self) -> int:
        """How many blocks a substream mixes. A global batch draws on 64 or more."""
        return max(8, -(-64 // self.substreams))

    def indices(self, substream: int, position: int) -> Iterator[int]:
        """Yield the endless clouds of `substream`, after its first `position`."""
        for epoch in count((position * self.substreams + substream) // self.size):
            before = [self._dealt(other, epoch) for other in range(substream + 1)]
            shares = [self._dealt(other, epoch + 1) - before[other] for other in range(substream + 1)]
            if shares[substream]:
                stretch = range(sum(shares[:substream]), sum(shares))
                yield from self._shuffled(epoch, stretch, skip=max(0, position - before[substream]))

    def _dealt(self, substream: int, epochs: int) -> int:
        """Count what `substream` has read after whole epochs. Substreams take the odd ones in turn."""
        return (epochs * self.size - substream + self.substreams - 1) // self.substreams

    def _shuffled(self, epoch: int, stretch: range, skip: int) -> Iterator[int]:
        blocks = self._random(epoch).permutation(-(-self.size // self.block_clouds))
        sizes = np.minimum(self.block_clouds, self.size - blocks * self.block_clouds)
        edges = np.concatenate([[0], sizes.cumsum()])
        first, resumed, last = edges.searchsorted([stretch[0], stretch[skip], stretch[-1]], "right") - 1
        for opening in range(resumed - (resumed - first) % self.window, last + 1, self.window):
            places = slice(opening, min(opening + self.window, last + 1))
            # Blocks are shuffled inside too, so one that two substreams share is divided anew each epoch.
            clouds = np.concatenate(
                [
                    block * self.block_clouds + self._random(epoch, block).permutation(size)
                    for block, size in zip(blocks[places].tolist(), sizes[places], strict=True)
                ]
            )
            start = max(stretch.start, int(edges[opening]))
            own = clouds[start - edges[opening] : stretch.stop - edges[opening]]
            mixed = self._random(epoch, "window", start).permutation(own)
            yield from mixed[max(0, stretch[skip] - start) :].tolist()

    def _random(self, *purpose: int | str) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self.seed, *purpose))
