"""A one-against-one linear SVM whose time grows linearly, whose memory is bounded, and which Ctrl-C stops."""

from collections.abc import Iterator, Sequence
from multiprocessing.pool import ThreadPool

import numpy as np

MOST_EXACT = 12_000
"""Up to this many training shapes, libsvm solves the whole problem. Their Gram matrix takes 1.2 GB."""
_PIECE = 6_000
_ROWS_AT_ONCE = 2048


def svm_predictions(
    known: np.ndarray, labels: np.ndarray, queries: np.ndarray, costs: Sequence[float]
) -> np.ndarray:
    """Return the classes (len(costs), Q) that an SVM on `known` (n, D) gives `queries` (Q, D) at each C.

    A larger training set is dealt into pieces that each hold every class, and their solutions are averaged.
    """
    from sklearn.svm import SVC

    classes, labels = np.unique(labels, return_inverse=True)
    members = np.split(labels.argsort(kind="stable"), np.bincount(labels).cumsum()[:-1])
    pieces = 1 if len(known) <= MOST_EXACT else -(-len(known) // _PIECE)
    duals = np.zeros((len(costs), len(classes) - 1, len(known)), np.float32)
    intercepts = np.zeros((len(costs), len(classes) * (len(classes) - 1) // 2))
    share = (-1 if len(classes) == 2 else 1) / pieces  # scikit-learn turns the sign for two classes.
    # Python handles no signal while libsvm runs, so the main thread only waits for it.
    with ThreadPool(1) as thread:
        for rows in _deal(members, pieces):
            gram = _gram(known[rows])
            # A piece is regularised like the largest exact problem. A higher C would slow libsvm down.
            scale = min(len(known), MOST_EXACT) / len(rows)
            for index, cost in enumerate(costs):
                fit = thread.apply_async(SVC(C=cost * scale, kernel="precomputed").fit, (gram, labels[rows]))
                while not fit.ready():
                    fit.wait(0.1)
                svm = fit.get()
                duals[index][:, rows[svm.support_]] += share * svm.dual_coef_
                intercepts[index] += share * svm.intercept_
            del gram
    solutions = zip(duals, intercepts, strict=True)
    return classes[np.stack([_vote(known, members, *solution, queries) for solution in solutions])]


def _deal(members: list[np.ndarray], pieces: int) -> Iterator[np.ndarray]:
    """Yield each piece's rows, class by class as libsvm reads them. A rare class repeats its shapes."""
    for piece in range(pieces):
        yield np.concatenate([own[piece % len(own) :: pieces] for own in members])


def _gram(rows: np.ndarray) -> np.ndarray:
    """Return the products (n, n) in libsvm's type. BLAS forms them many times faster than libsvm would."""
    gram = np.empty((len(rows), len(rows)))
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        block = slice(start, start + _ROWS_AT_ONCE)
        products = rows[block] @ rows[start:].T
        gram[block, start:], gram[start:, block] = products, products.T
    return gram


def _vote(
    known: np.ndarray,
    members: list[np.ndarray],
    duals: np.ndarray,
    intercepts: np.ndarray,
    queries: np.ndarray,
) -> np.ndarray:
    """Return the class (Q,) that wins most duels, from libsvm's `duals` (classes - 1, n).

    A duel's weights are formed first, so that a query costs no product with the training shapes.
    """
    from scipy.sparse import csr_array

    votes = np.zeros((len(queries), len(members)), np.int32)
    for first, own in enumerate(members[:-1]):
        rivals = members[first + 1 :]
        theirs, ends = np.concatenate(rivals), np.cumsum([0, *map(len, rivals)])
        of_rivals = csr_array((duals[first, theirs], theirs, ends), (len(rivals), len(known)))
        of_rivals.eliminate_zeros()
        weights = duals[first:, own] @ known[own] + of_rivals @ known
        wins = queries @ weights.T + intercepts[: len(rivals)] > 0
        intercepts = intercepts[len(rivals) :]
        votes[:, first] += wins.sum(1)
        votes[:, first + 1 :] += ~wins
    return votes.argmax(1)
