"""Means over seeds, and intervals for differences between them.

A difference has two sources of noise: which test shapes were drawn, and which seeds. Both are paired, so
what the compared models share cancels. With one seed only the first is known, and an interval is then
about these models. With several it is about their methods.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from scipy.special import betaln, stdtrit

# However alike a few variances look, they lend each other no more degrees of freedom than this.
_MOST_BORROWED = 20
_NEARLY_AS_LIKELY = 0.25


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


@dataclass(frozen=True, eq=False)
class Scores:
    """What the models of one method scored, by seed."""

    values: Mapping[int, float]
    influences: Mapping[int, np.ndarray]
    """How far each test shape (n,) moves a seed's score, for the seeds of which that is known."""
    network: Hashable = None
    """Methods with the same network start from the same weights, so their seeds are paired."""
    is_random: bool = True
    """Whether a seed drew the models. Where there is none, one model is the method."""

    @cached_property
    def sample(self) -> Sample:
        return Sample.of(self.values.values())

    @cached_property
    def influence(self) -> np.ndarray | None:
        """The influences (n,) on the mean over the seeds."""
        is_known = self.influences.keys() == self.values.keys()
        return np.asarray(sum(self.influences.values())) / len(self.values) if is_known else None

    def at(self, seeds: Collection[int]) -> "Scores":
        """Return the scores of those `seeds` alone."""
        if self.values.keys() <= set(seeds):
            return self
        values = {seed: value for seed, value in self.values.items() if seed in seeds}
        return replace(
            self, values=values, influences={x: y for x, y in self.influences.items() if x in seeds}
        )


Contrast = Sequence[tuple[float, Scores]]
"""Methods with weights that add up to zero."""


class Interval(NamedTuple):
    mean: float
    margin: float | None
    """Half of the interval's width. There is none with one seed and no scores by shape."""
    seeds: int
    model_margin: float | None
    """The margin for these very models, which covers the test shapes alone."""

    @property
    def is_noise(self) -> bool:
        return self.margin is None or abs(self.mean) <= self.margin + 1e-12

    @property
    def is_positive(self) -> bool:
        return self.mean > 0 and not self.is_noise


class _SeedNoise(NamedTuple):
    """What the seeds of one network add to a contrast's variance: `scale` × `variance`."""

    source: frozenset[Scores]
    variance: float
    scale: float
    freedom: float


def difference(first: Scores, second: Scores) -> Contrast:
    """Return `first` minus `second`, over the seeds that both have if there are any."""
    if first.is_random and second.is_random and (shared := first.values.keys() & second.values.keys()):
        first, second = first.at(shared), second.at(shared)
    return [(1, first), (-1, second)]


def intervals(contrasts: Sequence[Contrast], risk: float) -> list[Interval]:
    """Return an interval for each of some like contrasts. Each misses its truth with a chance of `risk`.

    The two sources of noise are joined as in Banerjee (1961), which never claims too much.
    """
    noises = _moderated([_seed_noise(contrast) for contrast in contrasts])
    return [_interval(contrast, noise, risk) for contrast, noise in zip(contrasts, noises, strict=True)]


def bare(contrast: Contrast) -> Interval:
    """Return the difference without a margin."""
    return Interval(math.fsum(weight * x.sample.mean for weight, x in contrast), None, _seeds(contrast), None)


@lru_cache(4096)
def _quantile(freedom: float, risk: float) -> float:
    return float(stdtrit(freedom, 1 - risk / 2))


def _interval(contrast: Contrast, noise: list[_SeedNoise], risk: float) -> Interval:
    def spread(variance: float, freedom: float) -> float:
        return _quantile(freedom, risk) ** 2 * variance

    mean, _, seeds, _ = bare(contrast)
    variances = [part.scale * part.variance for part in noise]
    of_seeds = 0.0
    if total := sum(variances):  # Satterthwaite's degrees of freedom.
        of_seeds = spread(
            total, 1 / sum((x / total) ** 2 / y.freedom for x, y in zip(variances, noise, strict=True))
        )
    influences = [x.influence for _, x in contrast if x.influence is not None]
    if len(influences) < len(contrast) or (shapes := len(influences[0])) < 2:
        return Interval(mean, math.sqrt(of_seeds) if seeds > 1 else None, seeds, None)

    # One imagined shape on which the models differ keeps a small or unanimous test set from seeming certain.
    imagined = sum(weight**2 for weight, _ in contrast) / 2 / shapes**2
    moved = np.array([weight for weight, _ in contrast]) @ np.array(influences)
    variance = float(moved @ moved) * shapes / (shapes - 1) + imagined
    of_shapes = spread(variance, shapes - 1)
    # The seeds' noise holds their chance hits on single shapes, and those must not count twice.
    twice = min(_interaction(contrast) / variance, 1) if noise else 0
    margin = math.sqrt(max(of_shapes, of_seeds + of_shapes * (1 - twice)))
    return Interval(mean, margin, seeds, math.sqrt(of_shapes))


def _seeds(contrast: Contrast) -> int:
    return min((len(x.values) for _, x in contrast if x.is_random), default=1)


def _by_network(contrast: Contrast) -> list[Contrast]:
    """Group the methods that have several seeds. One that has a single seed stands for that model."""
    groups = defaultdict(list)
    for weight, scores in contrast:
        if len(scores.values) > 1:
            groups[scores.network].append((weight, scores))
    return list(groups.values())


def _variance(terms: Sequence[tuple[float, Mapping[int, Any], Any]]) -> float:
    """Return the variance of a weighted sum of means, from each weight, its values by seed and mean."""
    deviations: dict[int, Any] = defaultdict(float)
    for weight, values, mean in terms:
        scale = weight / math.sqrt(len(values) * (len(values) - 1))
        for seed, value in values.items():
            deviations[seed] += scale * (value - mean)
    return sum(float(np.vdot(x, x)) for x in deviations.values())


def _interaction(contrast: Contrast) -> float:
    """Return the variance that comes from a seed's luck on single shapes."""
    return sum(
        _variance([(w, x.influences, x.influence) for w, x in terms]) for terms in _by_network(contrast)
    )


def _seed_noise(contrast: Contrast) -> list[_SeedNoise]:
    noise = []
    for terms in _by_network(contrast):
        scale = sum(weight**2 / len(x.values) for weight, x in terms)
        variance = _variance([(weight, x.values, x.sample.mean) for weight, x in terms]) / scale
        noise.append(_SeedNoise(frozenset(x for _, x in terms), variance, scale, _seeds(terms) - 1))
    return noise


def _moderated(noises: list[list[_SeedNoise]]) -> list[list[_SeedNoise]]:
    """Let the variances borrow from each other, the more so the more alike they are (Smyth, 2004).

    Three seeds alone tell little of a variance, and an interval from them would be too wide to be of use.
    No variance is lowered, since one method may well be less steady than all the others.
    """
    sources = defaultdict(list)
    for part in (part for noise in noises for part in noise if part.variance > 1e-20):
        sources[part.source].append(part)
    if len(sources) < 3:
        return noises
    freedoms = np.array([parts[0].freedom for parts in sources.values()])
    usual, borrowed = _prior(
        np.array([fmean(x.variance for x in parts) for parts in sources.values()]), freedoms
    )

    def moderate(part: _SeedNoise) -> _SeedNoise:
        freedom = part.freedom + borrowed
        drawn = (part.freedom * part.variance + borrowed * usual) / freedom
        return part._replace(variance=max(part.variance, drawn), freedom=freedom)

    return [[moderate(part) for part in noise] for noise in noises]


def _prior(variances: np.ndarray, freedoms: np.ndarray) -> tuple[float, float]:
    """Return the usual variance, and its degrees of freedom, such that the `variances` follow an F law.

    Few variances can look alike by chance, so it takes the fewest degrees that fit nearly as well as any.
    """
    degrees = np.geomspace(0.1, min(_MOST_BORROWED, (freedoms.sum() - freedoms.max()) / 2), 24)[:, None]
    usual = np.full_like(degrees, np.median(variances))
    for _ in range(30):  # These are EM steps.
        precisions = (degrees + freedoms) / (degrees * usual + freedoms * variances)
        usual = 1 / precisions.mean(1, keepdims=True)
    ratios = freedoms * variances / (degrees * usual)
    fits = freedoms / 2 * np.log(ratios) - (freedoms + degrees) / 2 * np.log1p(ratios)
    likelihoods = (fits - betaln(freedoms / 2, degrees / 2)).sum(1)
    chosen = np.argmax(likelihoods >= likelihoods.max() - _NEARLY_AS_LIKELY)
    return float(usual[chosen, 0]), float(degrees[chosen, 0])
