"""The features that a task on a frozen encoder works with."""

from dataclasses import replace

import numpy as np

from ssl3d.evaluation.task import Evaluation
from ssl3d.features.extraction import stored_features
from ssl3d.features.shapes import Shapes


def features_of(evaluation: Evaluation, shapes: Shapes) -> np.ndarray:
    """Return a copy of the features (n, D). The whole split is encoded, so its subsets share the work."""
    whole = replace(evaluation.shapes(*shapes.splits), rotate=shapes.rotate)
    features = stored_features(
        evaluation.workspace,
        evaluation.model,
        whole,
        evaluation.view,
        evaluation.world.device,
    )
    return features[whole.rows.searchsorted(shapes.rows)]
