"""The linear SVM and the kNN vote on frozen features (Oyarzun, 2024)."""

import warnings
from collections.abc import Sequence

import numpy as np

from ssl3d.evaluation.features import features_of
from ssl3d.evaluation.shapes import stratified
from ssl3d.evaluation.task import Result, Task, Trial
from ssl3d.training import NotApplicable

THESIS_C = 0.042
NEIGHBOURS = 20
# C × the feature width, which makes one grid suit every encoder. The first wins a tie.
_COSTS = (16, 4, 64, 1, 256)
_FOLDS = 5
_ENOUGH_SCORED = 2000
_MOST_TO_CHOOSE_ON = 10_000
_LARGEST_GRAM = 16_000  # 2 GB


class Probe(Task):
    def run(self, trial: Trial) -> Result:
        train, test = trial.training_shapes(), trial.test_shapes()
        if len(np.unique(train.labels)) < 2:
            raise NotApplicable(
                f"The probe needs training shapes of two classes, and '{self.dataset}' has one."
            )
        known, queries = features_of(trial, train), features_of(trial, test)
        with warnings.catch_warnings():  # with few shapes a class, scikit-learn suspects a regression
            warnings.filterwarnings("ignore", "The number of unique classes")
            predictions, c = classify(known, train.labels, queries, trial.seed)
        metrics = {name: float((guess == test.labels).mean()) for name, guess in predictions.items()}
        return {"metrics": metrics, "svm_c": c, "train_shapes": len(train), "test_shapes": len(test)}


def classify(
    known: np.ndarray, labels: np.ndarray, queries: np.ndarray, seed: int
) -> tuple[dict[str, np.ndarray], float]:
    """Each metric's predictions for `queries` (Q, D), and the C that was chosen on `known` (n, D)."""
    from sklearn.neighbors import KNeighborsClassifier
    from sklearn.preprocessing import StandardScaler

    # Neither classifier sees a shift, and float32 products of centred features lose fewer digits.
    centre = known.mean(0)
    known, queries = known - centre, queries - centre
    scaler = StandardScaler().fit(known)
    standard = scaler.transform(known)
    c = choose_c(standard, labels, seed)
    knn = KNeighborsClassifier(min(NEIGHBOURS, len(known)), algorithm="brute").fit(known, labels)
    return {
        "svm_accuracy": svm_predictions(standard, labels, scaler.transform(queries), [c])[0],
        "svm_accuracy_thesis": svm_predictions(known, labels, queries, [THESIS_C])[0],
        "knn_accuracy": knn.predict(queries),
    }, c


def choose_c(features: np.ndarray, labels: np.ndarray, seed: int) -> float:
    """Stratified cross-validation, which stops once enough shapes have been scored."""
    costs = [cost / features.shape[1] for cost in _COSTS]
    used = np.random.default_rng(seed).permutation(stratified(labels, _MOST_TO_CHOOSE_ON, "choice of C"))
    used = used[labels[used].argsort(kind="stable")]
    hits, scored = np.zeros(len(costs)), 0
    for fold in range(_FOLDS):
        held = used[fold::_FOLDS]
        kept = np.setdiff1d(used, held)
        if scored < _ENOUGH_SCORED and len(held) and len(np.unique(labels[kept])) > 1:
            guesses = svm_predictions(features[kept], labels[kept], features[held], costs)
            hits += (guesses == labels[held]).sum(1)
            scored += len(held)
    return costs[hits.argmax()]


def svm_predictions(
    known: np.ndarray, labels: np.ndarray, queries: np.ndarray, costs: Sequence[float]
) -> np.ndarray:
    """(len(costs), Q): the classes that a one-against-one linear SVM gives at each C."""
    from sklearn.svm import SVC

    # libsvm works class by class, and so reads the Gram matrix in runs.
    by_class = labels.argsort(kind="stable")
    known, labels, kernel = known[by_class], labels[by_class], "linear"
    if len(known) <= _LARGEST_GRAM:  # BLAS forms it many times faster than libsvm would
        known, queries = (known @ known.T).astype(float), (queries @ known.T).astype(float)
        kernel = "precomputed"
    return np.stack([SVC(C=c, kernel=kernel).fit(known, labels).predict(queries) for c in costs])
