"""Score each run of a study by five-fold cross-validation on a dataset's training shapes.

python tools/compare_choices.py STUDY DATASET

Every training shape is held out once, so the intervals are less than half as wide as those of one
validation split. No test shape is read. Differences are from the mean over the seeds of the first run.
"""

import sys
from pathlib import Path

import numpy as np
from joblib import Memory
from scipy.stats import mode
from sklearn.model_selection import StratifiedKFold
from sklearn.svm import SVC

from ssl3d.core.allocator import keep_freed_memory
from ssl3d.core.workspace import Workspace
from ssl3d.data import open_dataset
from ssl3d.encoders import ENCODERS, Encoder
from ssl3d.encoders.features import pooled_features
from ssl3d.evaluation.probe import NEIGHBOURS
from ssl3d.evaluation.task import USUAL_POINTS
from ssl3d.layers import linear
from ssl3d.models import open_model
from ssl3d.runs import Folder
from ssl3d.runs.ablations import read_listing

COST = 8
"""The SVM's C, times the feature width."""


def held_out_hits(encoder: Encoder, dataset: str) -> np.ndarray:
    """Return whether the SVM and the vote get each shape right (2, n) while it is held out."""
    data = open_dataset(Workspace.at(None), dataset)
    shapes = data.read("train", {"points", "label"}, np.arange(data.info.splits["train"]))
    features, labels = pooled_features(encoder, shapes["points"][:, :USUAL_POINTS]), shapes["label"].numpy()
    features -= features.mean(0)
    standardised = features / features.std(0).clamp_min(1e-12)
    # One matrix of products serves all folds.
    products, kernel = (linear(x, x).numpy() for x in (features, standardised))
    hits = np.zeros((2, len(labels)))
    for known, held in StratifiedKFold(5).split(features, labels):
        known = known[labels[known].argsort(kind="stable")]
        svm = SVC(C=COST / features.shape[1], kernel="precomputed").fit(
            kernel[known][:, known], labels[known]
        )
        distances = products.diagonal()[known] - 2 * products[held][:, known]
        votes = mode(labels[known][distances.argpartition(NEIGHBOURS)[:, :NEIGHBOURS]], 1).mode
        hits[:, held] = np.stack([svm.predict(kernel[held][:, known]), votes]) == labels[held]
    return hits


def model_hits(folder: Path | None, sha256: str, dataset: str) -> np.ndarray:
    """Return the hits (3, n) of a model, or of the floor. The last are the SVM's on the learnt features."""
    encoder = open_model(folder).encoder() if folder else ENCODERS.resolve("surfels").build()
    whole = held_out_hits(encoder, dataset)
    encoder.keep_to_learnt_features()
    return np.vstack([whole, held_out_hits(encoder, dataset)[0]])


def row(name: str, hits: np.ndarray, base: np.ndarray) -> str:
    """Return a table's row: the scores, and their paired differences from `base` with 95% intervals."""
    changes = 100 * (hits - base)
    reach = 1.96 * changes.std(1) / np.sqrt(changes.shape[1])
    cells = zip(100 * hits.mean(1), changes.mean(1), reach, strict=True)
    return f"| {name} | " + " | ".join(f"{score:.1f} ({x:+.1f} ± {y:.1f})" for score, x, y in cells) + " |"


def main(study: str, dataset: str) -> None:
    keep_freed_memory()
    workspace = Workspace.at(None)
    cached = Memory(workspace.cache / "choices", verbose=0).cache(model_hits, ignore=["folder"])
    runs = read_listing(workspace, study).runs
    models = {run.name: Folder(workspace.runs / run.id).model for run in runs}
    models[f"the twin of {runs[0].name}"] = Folder(workspace.runs / runs[0].id).twin
    hits = {name: cached(x, open_model(x).sha256, dataset) for name, x in models.items() if x.exists()}
    base = np.mean([hits[run.name] for run in runs if run.axes | {"seed": 0} == runs[0].axes], 0)
    print("| Run | SVM | kNN | SVM on the learnt features |\n|---|---|---|---|")
    for name, each in {"the base": base, "the floor": cached(None, "", dataset), **hits}.items():
        print(row(name, each, base))


if __name__ == "__main__":
    main(*sys.argv[1:])
