"""How long a cloud takes in each network: as measured on this site, or else as counted for an H100."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from statistics import median

from ssl3d.core.errors import BadInput
from ssl3d.grid.plan.operations import Network, count_operations
from ssl3d.runs.rates import Rate

TARGET_HARDWARE = "H100"
_MOST_OTHERS = 8
"""So many measured networks beyond the plan's own are counted, to scale the others by."""


class Speeds:
    """It goes by the kind of hardware with the most `rates`."""

    def __init__(self, rates: Iterable[Rate], planned: Iterable[Network]) -> None:
        rates = list(rates)
        kinds = Counter(rate.hardware for rate in rates)
        self.hardware = max(kinds, key=kinds.__getitem__, default=TARGET_HARDWARE)
        measured = defaultdict(list)
        for rate in rates:
            if rate.hardware == self.hardware:
                measured[Network.of(rate.network)].append(rate)

        own = measured.keys() & set(planned)
        others = [network for network in measured if network not in own]
        self._seconds: dict[Network, float] = {}
        self.sources: set[str] = set()
        """Where the rates in use came from. It is empty if nothing has been measured."""
        for network in [*sorted(own), *others[-_MOST_OTHERS:]]:
            with suppress(BadInput):  # It was a plugin that is not loaded now.
                if count_operations(network).h100_seconds:
                    self._seconds[network] = 1 / median(x.clouds_per_second for x in measured[network])
                    self.sources.update(rate.source for rate in measured[network])
        self.hardware = self.hardware if self.sources else TARGET_HARDWARE

    def is_measured(self, network: Network) -> bool:
        return network in self._seconds

    def seconds(self, network: Network) -> float:
        """Return the device time for one cloud. An unmeasured network is scaled from the most similar."""
        counted = count_operations(network).h100_seconds
        if network in self._seconds or not (self._seconds and counted):
            return self._seconds.get(network, counted)

        def ratio(other: Network) -> float:
            return counted / count_operations(other).h100_seconds

        nearest = min(self._seconds, key=lambda x: (x.encoder != network.encoder, abs(math.log(ratio(x)))))
        return self._seconds[nearest] * ratio(nearest)
