"""How much of a trained network's score is left on damaged clouds."""

from collections.abc import Sequence

import numpy as np
import torch.nn.functional as F

from ssl3d.core.heartbeat import heartbeat
from ssl3d.evaluation.corruptions import CORRUPTIONS, STRENGTHS, Corrupted, corrupt
from ssl3d.evaluation.score import Score
from ssl3d.evaluation.scorers import Scorer
from ssl3d.evaluation.task import Result
from ssl3d.runs.shape_scores import ShapeScores


class Robustness(Score):
    def measure(self, scorer: Scorer) -> Result:
        from ssl3d.evaluation.figures import draw_robustness

        encoder, metric = scorer.network.encoder, scorer.headline

        def score(kind: str, strength: int) -> ShapeScores:
            heartbeat.progress()
            clouds, origins = corrupt(scorer.clouds, encoder.channels, kind, strength)
            filled = encoder.fill(clouds)
            # The points that are repeated to give the encoder enough are not scored twice.
            return scorer.score(filled, F.pad(origins, (0, filled.shape[1] - clouds.shape[1]), value=-1))

        clean = scorer.score(*Corrupted.whole(scorer.clouds))
        each = {kind: [score(kind, strength) for strength in STRENGTHS] for kind in CORRUPTIONS}
        kinds = {kind: _together(scores) for kind, scores in each.items()}
        scores = {"corrupted": _together(list(kinds.values())), "clean": clean, **kinds}
        curves = {kind: [x.mean() for x in by_strength] for kind, by_strength in each.items()}
        evaluation = scorer.evaluation
        draw_robustness(clean.mean(), curves, metric, evaluation.folder.pictures / "robustness.png")
        named = {f"{name}_{metric}": by_shape for name, by_shape in scores.items()}
        return evaluation.result(scorer.test, named) | {"by_strength": curves}


def _together(scores: Sequence[ShapeScores]) -> ShapeScores:
    """Pool the scores. A shape's damaged copies stay one row, since they are not independent."""
    return ShapeScores(np.mean([x.earned for x in scores], 0), np.mean([x.possible for x in scores], 0))
