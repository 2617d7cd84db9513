"""What each test shape added to an evaluation's scores, which paired intervals and leak checks need."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from ssl3d.core.errors import Damaged
from ssl3d.core.files import atomically
from ssl3d.runs.archive import read_file

FILE = "shapes.safetensors"
MODEL, TWIN, SURFELS = "model", "twin", "surfels"
"""The names of the evaluated model, and of the two baselines of a frozen task."""


class ShapeScores(NamedTuple):
    """One metric on n shapes, as the mean over G groups of what was earned over what was possible.

    Accuracy has one group. Class accuracy has one for each class, and IoU one for each part.
    """

    earned: np.ndarray
    """What each shape earned in each group (n, G)."""
    possible: np.ndarray
    """What each shape could have earned (n, G)."""
    to_others: np.ndarray | None = None
    """What the other shapes earn because of each (n,), where they are scored against each other."""

    @classmethod
    def of(cls, values: np.ndarray, groups: np.ndarray | None = None) -> "ShapeScores":
        """Return the metric that averages `values` (n,), or that averages their means in `groups` (n,)."""
        members = np.ones((len(values), 1), bool) if groups is None else groups[:, None] == np.unique(groups)
        return cls(values[:, None] * members, members)

    def among(self, kept: np.ndarray) -> "ShapeScores":
        """Return the same metric on the shapes under the mask `kept`."""
        to_others = None if self.to_others is None else self.to_others[kept] * kept.mean()
        return ShapeScores(self.earned[kept], self.possible[kept], to_others)

    def mean(self) -> float:
        earned, possible = self.earned.sum(0, float), self.possible.sum(0, float)
        return float((earned[possible > 0] / possible[possible > 0]).mean())

    def influence(self) -> np.ndarray:
        """Return how far each shape (n,) moves the mean. The squares add up to the mean's variance."""
        possible = self.possible.sum(0, float)
        weights = np.where(possible > 0, 1 / possible.clip(1e-12), 0)
        ratios = self.earned.sum(0, float) * weights
        moved = self.earned @ weights - self.possible @ (ratios * weights)
        if self.to_others is not None:
            moved += (self.to_others - self.to_others.mean()) * weights[0]
        return moved / np.count_nonzero(possible)


class ShapeFile(NamedTuple):
    """The content of an evaluation's `shapes.safetensors`."""

    scores: dict[str, dict[str, ShapeScores]]
    """For the model and each baseline, the scores by metric."""
    seen: np.ndarray | None = None
    """Whether each shape (n,) was in the run's pretraining data, or None where that is not known."""

    def write(self, path: Path) -> None:
        arrays: dict[str, np.ndarray] = {
            f"{who}/{field}/{metric}": np.ascontiguousarray(values, _stored_type(values))
            for who, metrics in self.scores.items()
            for metric, scores in metrics.items()
            for field, values in scores._asdict().items()
            if values is not None
        }
        with atomically(path) as scratch:
            scratch.write_bytes(safetensors.save(arrays | ({} if self.seen is None else {"seen": self.seen})))

    @classmethod
    def read(cls, path: Path) -> "ShapeFile":
        try:
            arrays = safetensors.load(read_file(path))
        except SafetensorError:
            raise Damaged(f"{path} is damaged. Delete it, and run `ssl3d rescore`.") from None
        seen = arrays.pop("seen", None)
        scores: dict[str, dict[str, ShapeScores]] = defaultdict(dict)
        for who, field, metric in (key.split("/", 2) for key in arrays):
            if field == "earned":
                parts = (arrays.get(f"{who}/{name}/{metric}") for name in ShapeScores._fields)
                scores[who][metric] = ShapeScores._make(parts)
        return cls(dict(scores), seen)


def means(scores: Mapping[str, ShapeScores]) -> dict[str, float]:
    return {metric: by_shape.mean() for metric, by_shape in scores.items()}


def _stored_type(values: np.ndarray) -> type:
    return bool if values.dtype == bool else np.float32
