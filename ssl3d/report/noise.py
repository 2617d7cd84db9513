"""Means over seeds, and whether a difference between two arms is more than their noise."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from scipy.special import stdtrit


class Sample(NamedTuple):
    mean: float
    deviation: float | None
    """The sample standard deviation. One value has none."""
    seeds: int

    @classmethod
    def of(cls, values: Collection[float]) -> "Sample":
        count = len(values)
        mean = math.fsum(values) / count
        squares = math.fsum((value - mean) ** 2 for value in values)
        return cls(mean, math.sqrt(squares / (count - 1)) if count > 1 else None, count)


class Gain(NamedTuple):
    mean: float
    margin: float | None
    """Half of the 95% interval of a paired t-test. One pair has none."""
    pairs: int

    @property
    def is_noise(self) -> bool:
        return self.margin is None or abs(self.mean) <= self.margin + 1e-12


def paired_gain(scores: Mapping[int, float], baseline: Mapping[int, float]) -> Gain | None:
    """Over the seeds that both have. A run starts from the weights of the control with its seed."""
    differences = [score - baseline[seed] for seed, score in scores.items() if seed in baseline]
    if not differences:
        return None
    mean, deviation, pairs = Sample.of(differences)
    margin = None if deviation is None else float(stdtrit(pairs - 1, 0.975)) * deviation / math.sqrt(pairs)
    return Gain(mean, margin, pairs)
