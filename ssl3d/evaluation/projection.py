"""The training shapes' frozen features in the plane, by t-SNE and UMAP, and how well classes separate."""

import warnings
from typing import Literal

import numpy as np
import torch

from ssl3d.evaluation.features import features_of
from ssl3d.evaluation.task import Evaluation, Result, Task
from ssl3d.training import NotApplicable

_MOST_SHAPES = 10_000
_FEWEST_SHAPES = 4


class Projection(Task):
    method: Literal["both", "tsne", "umap"] = "both"
    """Which of the two pictures to make."""

    @property
    def splits(self) -> set[str]:
        return {"train"}

    def run(self, evaluation: Evaluation) -> Result:
        from sklearn.metrics import silhouette_score

        from ssl3d.evaluation.figures import draw_projection

        shapes = evaluation.training_shapes().at_most(self.limit or _MOST_SHAPES)
        if len(shapes) < _FEWEST_SHAPES or not 1 < len(np.unique(shapes.labels)) < len(shapes):
            raise NotApplicable(
                f"A projection needs {_FEWEST_SHAPES} training shapes, two classes, and two shapes of one "
                f"class. Raise the limit, or add shapes to '{self.dataset}'."
            )
        features = features_of(evaluation, shapes)
        metrics = {"silhouette": float(silhouette_score(features.astype(float), shapes.labels))}
        for name, title, project in (("tsne", "t-SNE", _tsne), ("umap", "UMAP", _umap)):
            if self.method in (name, "both") and not evaluation.is_baseline:
                collapsed = not np.ptp(features, axis=0).any()  # which both methods would turn into NaN
                plane = (
                    np.zeros((len(shapes), 2)) if collapsed else project(features, evaluation.seed % 2**32)
                )
                metrics[f"silhouette_{name}"] = float(silhouette_score(plane, shapes.labels))
                draw_projection(
                    plane,
                    shapes.labels,
                    evaluation.classes,
                    title,
                    evaluation.folder.pictures / f"{name}.png",
                )
        return {"metrics": metrics, "train_shapes": len(shapes)}


def _tsne(features: np.ndarray, seed: int) -> np.ndarray:
    from sklearn.manifold import TSNE

    return TSNE(perplexity=min(100, (len(features) - 1) / 3), random_state=seed).fit_transform(features)


def _umap(features: np.ndarray, seed: int) -> np.ndarray:
    threads = torch.get_num_threads()
    from sklearn.neighbors import NearestNeighbors
    from umap import UMAP

    # Exact neighbours take less time than compiling UMAP's approximate search.
    count = min(30, len(features) - 1)
    distances, indices = NearestNeighbors(n_neighbors=count).fit(features).kneighbors(features)
    umap = UMAP(
        n_neighbors=count,
        min_dist=0.1,
        random_state=seed,
        n_jobs=1,
        precomputed_knn=(indices, distances),
        compatibility_layout=True,
    )
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that it cannot place new shapes
        plane = umap.fit_transform(features)
    torch.set_num_threads(threads)  # numba raises OpenMP's count, which would change later work's rounding
    return plane
