"""How long a cloud takes in each network: as measured on this site, or else as counted for an H100."""

import math
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import islice
from statistics import median

from ssl3d.core.errors import BadInput
from ssl3d.grid.plan.operations import Workload, count_operations
from ssl3d.runs.naming import grouped
from ssl3d.runs.rates import Rate

_MOST_OTHERS = 8
"""The most measured networks, besides the plan's own, from which unmeasured ones are scaled."""
_FILLS_A_GPU = 1e-5
"""A network of fewer counted seconds a cloud leaves a GPU idle, so its rate says nothing of larger ones."""


class Speeds:
    """The time that a cloud takes in each network.

    It uses the kind of hardware with the most `rates` that tell something of the `planned` networks.
    """

    def __init__(self, rates: Iterable[Rate], planned: Collection[Workload]) -> None:
        self.hardware = "H100"
        self.sources: set[str] = set()
        """Where the rates in use came from. It is empty if they are the targets."""
        self._seconds: dict[Workload, float] = {}
        for alike in sorted(grouped(rates, lambda rate: rate.hardware).values(), key=len, reverse=True):
            if telling := _telling(alike, planned):
                self.hardware = alike[0].hardware
                for network, measured in telling.items():
                    self._seconds[network] = 1 / median(rate.clouds_per_second for rate in measured)
                    self.sources.update(rate.source for rate in measured)
                break

    def is_measured(self, network: Workload) -> bool:
        return network in self._seconds

    def seconds(self, network: Workload) -> float:
        """Return the device time for one cloud. An unmeasured network is scaled from the most similar."""
        counted = _counted(network)
        if network in self._seconds or not (self._seconds and counted):
            return self._seconds.get(network, counted)
        nearest = min(
            self._seconds, key=lambda x: (x.encoder != network.encoder, abs(math.log(counted / _counted(x))))
        )
        return self._seconds[nearest] * counted / _counted(nearest)


def _telling(rates: list[Rate], planned: Collection[Workload]) -> dict[Workload, list[Rate]]:
    """Return the rates of the planned networks, and of a few others."""
    measured = grouped(rates, lambda rate: Workload.of(rate.network))
    needs_large = rates[0].is_on_gpu and any(_counted(network) > _FILLS_A_GPU for network in planned)
    least = _FILLS_A_GPU if needs_large else 0
    own = [network for network in measured if network in planned and _counted(network) > least]
    others = (network for network in measured if network not in planned and _counted(network) > least)
    return {network: measured[network] for network in [*own, *islice(others, _MOST_OTHERS)]}


def _counted(network: Workload) -> float:
    with suppress(BadInput):  # It is a plugin that is not loaded now.
        return count_operations(network).h100_seconds
    return 0
