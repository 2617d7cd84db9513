"""The scores that a table compares, on the test shapes that none of its runs was pretrained on."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ssl3d.report.arms import Arm
from ssl3d.report.intervals import Scores
from ssl3d.report.study import Protocol
from ssl3d.runs.outcomes import Outcome, noting
from ssl3d.runs.shape_scores import FILE, MODEL, SURFELS, ShapeFile, ShapeScores

FEWEST_UNSEEN = 100


class Leak(NamedTuple):
    """How many test shapes there are, and how many of them no run of the table has seen."""

    shapes: int
    unseen: int
    is_avoided: bool
    """Whether the table's scores are those on the unseen shapes."""


class Scoring:
    """One protocol's scores by shape. Those of a large study are too many to hold at once."""

    def __init__(self, protocol: Protocol, problems: list[str]) -> None:
        self.protocol = protocol
        self._files: dict[str, ShapeFile] = {}
        for outcome in protocol.outcomes:
            with noting(problems), suppress(FileNotFoundError):
                self._files[outcome.record.id] = ShapeFile.read(outcome.folder.path / FILE)
        sizes = {len(x.earned) for file in self._files.values() for x in file.scores.get(MODEL, {}).values()}
        if len(sizes) > 1:  # The runs were scored on different shapes, so nothing can be paired.
            self._files = {}
        seen = [file.seen for file in self._files.values() if file.seen is not None]
        self._unseen = ~np.any(seen, 0) if seen else np.ones(0, bool)

    def leak(self, metric: str) -> Leak | None:
        """Count the test shapes that no run has seen, or return None if no run is known to have seen any."""
        if self._unseen.all():
            return None
        scored = (outcome for outcome in self.protocol.outcomes if metric in outcome.scores)
        unseen = int(self._unseen.sum())
        can_avoid = unseen >= FEWEST_UNSEEN and all(self._by_shape(x, MODEL, metric) for x in scored)
        return Leak(len(self._unseen), unseen, can_avoid)

    def scores(self, metric: str, who: str) -> dict[Arm, Scores]:
        """Return what each arm's models scored, or their twins."""
        leak, found = self.leak(metric), {}
        for arm, outcomes in self.protocol.done.items():
            if scores := self._scores(outcomes, metric, who, leak, arm.encoder):
                found[arm] = scores
        return found

    def surfels(self, metric: str) -> Scores | None:
        """Return the score of `surfels`, of which each frozen evaluation holds a copy."""
        if holders := [outcome for outcome in self.protocol.outcomes if metric in outcome.baseline(SURFELS)]:
            best = max(holders, key=lambda x: (x.baseline(SURFELS)[metric], x.record.id in self._files))
            return self._scores({0: best}, metric, SURFELS, self.leak(metric), SURFELS)
        return None

    def _scores(
        self, outcomes: dict[int, Outcome], metric: str, who: str, leak: Leak | None, network: object
    ) -> Scores | None:
        values, influences = {}, {}
        for seed, outcome in outcomes.items():
            whole = (outcome.scores if who == MODEL else outcome.baseline(who)).get(metric)
            by_shape = self._by_shape(outcome, who, metric)
            if leak and leak.is_avoided:
                by_shape = by_shape and by_shape.among(self._unseen)
                whole = by_shape.mean() if by_shape else None
            if whole is not None:
                values[seed] = whole
                if by_shape:
                    influences[seed] = by_shape.influence()
        return Scores(values, influences, str(network), who != SURFELS) if values else None

    def _by_shape(self, outcome: Outcome, who: str, metric: str) -> ShapeScores | None:
        file = self._files.get(outcome.record.id)
        return file.scores.get(who, {}).get(metric) if file else None
