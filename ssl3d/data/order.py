"""Which clouds a lane reads, in which order.

Each epoch puts the blocks in a new order and cuts that row of clouds into one stretch for each lane,
so a rank reads only its own blocks. A lane shuffles the clouds of a few blocks at a time, a window.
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
    lanes: int
    seed: int

    @property
    def window(self) -> int:
        """How many blocks a lane mixes. A global batch draws on 64 or more."""
        return max(8, -(-64 // self.lanes))

    def indices(self, lane: int, position: int) -> Iterator[int]:
        """The endless clouds of `lane`, after its first `position`."""
        for epoch in count((position * self.lanes + lane) // self.size):
            before = [self._dealt(other, epoch) for other in range(lane + 1)]
            shares = [self._dealt(other, epoch + 1) - before[other] for other in range(lane + 1)]
            if shares[lane]:
                stretch = range(sum(shares[:lane]), sum(shares))
                yield from self._shuffled(epoch, stretch, skip=max(0, position - before[lane]))

    def _dealt(self, lane: int, epochs: int) -> int:
        """How many clouds `lane` has read after whole epochs. Lanes take the odd ones in turn."""
        return (epochs * self.size - lane + self.lanes - 1) // self.lanes

    def _shuffled(self, epoch: int, stretch: range, skip: int) -> Iterator[int]:
        blocks = self._random(epoch).permutation(-(-self.size // self.block_clouds))
        sizes = np.minimum(self.block_clouds, self.size - blocks * self.block_clouds)
        edges = np.concatenate([[0], sizes.cumsum()])
        first, resumed, last = edges.searchsorted([stretch[0], stretch[skip], stretch[-1]], "right") - 1
        for opening in range(resumed - (resumed - first) % self.window, last + 1, self.window):
            places = slice(opening, min(opening + self.window, last + 1))
            # Shuffling inside blocks too lets a block that two lanes share fall apart anew in each epoch.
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
