"""The effect of each encoder, pretext and dataset on a score, averaged over the other two axes."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ssl3d.report.intervals import Contrast, Interval, Scores, intervals

AXES = ("encoder", "pretext", "dataset")
Levels = tuple[str, str, str]


class Effect(NamedTuple):
    axis: str
    level: str
    interval: Interval
    """How far the level lies above the mean of its axis's levels."""


def effects(cells: list[tuple[Levels, Scores]], risk: float) -> list[Effect]:
    """Return the effects, each axis from its best level down. They share the `risk` of missing."""
    contrasts = {axis: _contrasts(cells, index) for index, axis in enumerate(AXES)}
    count = sum(map(len, contrasts.values()))
    found = []
    for axis, by_level in contrasts.items():
        estimated = zip(by_level, intervals(list(by_level.values()), risk / max(1, count)), strict=True)
        found += [Effect(axis, level, x) for level, x in sorted(estimated, key=lambda pair: -pair[1].mean)]
    return found


def _contrasts(cells: list[tuple[Levels, Scores]], axis: int) -> Mapping[str, Contrast]:
    """Fit the sum of three effects by least squares, so that missing cells favour no level.

    In a whole grid that gives each level's mean minus the grand mean. Levels that the cells cannot tell
    from those of another axis have no effect.
    """
    columns = sorted({column for levels, _ in cells for column in enumerate(levels)})
    own = np.array([index == axis for index, _ in columns])
    if own.sum() < 2:
        return {}
    design = np.array([[levels[index] == level for index, level in columns] for levels, _ in cells], float)
    wanted = np.eye(len(columns))[own] - own / own.sum()
    weights = wanted @ np.linalg.pinv(design, 1e-10)
    names = [level for index, level in columns if index == axis]
    return {
        name: [(float(weight), x) for weight, (_, x) in zip(row, cells, strict=True) if abs(weight) > 1e-9]
        for name, row, aim in zip(names, weights, wanted, strict=True)
        if np.allclose(row @ design, aim)
    }
