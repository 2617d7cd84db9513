"""The linear SVM and the kNN vote on frozen features (Oyarzun, 2024)."""

import warnings

import numpy as np

from ssl3d.data import DatasetInfo
from ssl3d.evaluation.features import features_of
from ssl3d.evaluation.svm import MOST_EXACT, svm_predictions
from ssl3d.evaluation.task import Evaluation, Result, Task
from ssl3d.features.shapes import stratified
from ssl3d.runs.shape_scores import ShapeScores

THESIS_C = 0.042
NEIGHBOURS = 20
# These are C × the feature width, which makes one grid suit every encoder. The first wins a tie.
_COSTS = (16, 4, 64, 1, 256)
_FOLDS = 5
_ENOUGH_SCORED = 2000
_MOST_TO_CHOOSE_ON = 10_000
_ROWS_AT_ONCE = 1024


class Probe(Task):
    def revisions(self, data: DatasetInfo) -> list[str]:
        known = min(data.splits.get("train", 0) + data.splits.get("val", 0), self.limit or np.inf)
        return super().revisions(data) + ["pieces"] * bool(known > MOST_EXACT)

    def run(self, evaluation: Evaluation) -> Result:
        train, test = evaluation.taught_shapes()
        known, queries = features_of(evaluation, train), features_of(evaluation, test)
        with warnings.catch_warnings():  # With few shapes a class, scikit-learn suspects a regression.
            warnings.filterwarnings("ignore", "The number of unique classes")
            predictions, c = classify(known, train.labels, queries, evaluation.seed)
        scores = {name: ShapeScores.of(guess == test.labels) for name, guess in predictions.items()}
        return evaluation.result(test, scores) | {"svm_c": c, "train_shapes": len(train)}


def classify(
    known: np.ndarray, labels: np.ndarray, queries: np.ndarray, seed: int
) -> tuple[dict[str, np.ndarray], float]:
    """Return each metric's predictions for `queries` (Q, D), and the C that was chosen on `known` (n, D).

    It overwrites both matrices, since copies of large ones would take most of the memory.
    """
    from sklearn.neighbors import KNeighborsClassifier
    from sklearn.preprocessing import StandardScaler

    # Neither classifier sees a shift, and float32 products of centred features lose fewer digits.
    centre = known.mean(0)
    known -= centre
    queries -= centre
    # If every training shape had a vote, all queries would get the same answer.
    voters = NEIGHBOURS if len(known) > NEIGHBOURS else len(known) // len(np.unique(labels))
    knn = KNeighborsClassifier(voters, algorithm="brute").fit(known, labels)
    voted = np.concatenate([knn.predict(block) for block in _blocks(queries)])
    (raw,) = svm_predictions(known, labels, queries, [THESIS_C])

    scaler = StandardScaler(copy=False)
    for block in _blocks(known):
        scaler.partial_fit(block)
    known, queries = scaler.transform(known), scaler.transform(queries)
    c = choose_c(known, labels, seed)
    (standardised,) = svm_predictions(known, labels, queries, [c])
    return {"svm_accuracy": standardised, "svm_accuracy_thesis": raw, "knn_accuracy": voted}, c


def choose_c(features: np.ndarray, labels: np.ndarray, seed: int) -> float:
    """Choose C by stratified cross-validation, which stops once enough shapes have been scored."""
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


def _blocks(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE))
