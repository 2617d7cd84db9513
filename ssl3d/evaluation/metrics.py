"""From predictions to what each test shape adds to a score."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssl3d.runs.shape_scores import ShapeScores

_SIMILARITIES_AT_ONCE = 2**20


def classification_scores(guesses: np.ndarray, truth: np.ndarray) -> dict[str, ShapeScores]:
    hits = guesses == truth
    return {"accuracy": ShapeScores.of(hits), "class_accuracy": ShapeScores.of(hits, truth)}


def confusion_matrix(guesses: np.ndarray, truth: np.ndarray, classes: int) -> np.ndarray:
    """Return the counts (classes, classes), with a row for each true class."""
    return np.bincount(truth * classes + guesses, minlength=classes**2).reshape(classes, classes)


def part_overlaps(guesses: np.ndarray, truth: np.ndarray, parts: int) -> ShapeScores:
    """Return each part's intersection and union in each shape, from the parts (n, N) of all points.

    The mean is the IoU accumulated over the shapes. A point whose true part is negative does not count.
    """
    both, either = np.zeros((2, len(truth), parts), int)
    for shape, (guess, true) in enumerate(zip(guesses, truth, strict=True)):
        guess, true = guess[true >= 0], true[true >= 0]
        both[shape] = np.bincount(true[guess == true], minlength=parts)
        either[shape] = np.bincount(np.r_[guess, true], minlength=parts) - both[shape]
    return ShapeScores(both, either)


def shape_ious(overlaps: ShapeScores, own_parts: Sequence[Sequence[int]] | None = None) -> np.ndarray:
    """Return each shape's mean IoU (n,) over the parts that its truth or its prediction has.

    With `own_parts` it follows ShapeNetPart: all of the category's parts count, and an absent one scores 1.
    """
    both, either, _ = overlaps
    ious = np.where(either > 0, both / either.clip(1), 1)
    counted = either > 0 if own_parts is None else own_parts
    return np.array([row[own].mean() for row, own in zip(ious, counted, strict=True)])


def retrieval_scores(features: np.ndarray, labels: np.ndarray) -> dict[str, ShapeScores]:
    """Return the top-1 precision and the average precision of each shape that has another of its class.

    All others are ranked by cosine. Tied shapes share the precision at the end of their tie, as in
    scikit-learn, so the order in which they are stored earns nothing.
    """
    # Once rounded, equal features tie exactly, wherever they stand in the product.
    unit, classes = F.normalize(torch.tensor(features, dtype=torch.float64)), torch.from_numpy(labels)
    answerable = classes.bincount()[classes] > 1
    earned, to_others = torch.zeros(2, 2, len(unit), dtype=torch.float64)
    for queries in answerable.nonzero()[:, 0].split(max(1, _SIMILARITIES_AT_ONCE // len(unit))):
        distance = (1 - unit[queries] @ unit.T).round(decimals=12)
        distance[torch.arange(len(queries)), queries] = torch.inf
        distance, ranking = distance.sort(1)
        ranking, retrieved = ranking[:, :-1], torch.searchsorted(distance, distance, right=True)[:, :-1]
        relevant = (classes[ranking] == classes[queries, None]).double()
        precision = relevant.cumsum(1).gather(1, retrieved - 1) / retrieved
        average = (precision * relevant).sum(1) / relevant.sum(1)
        earned[0, queries], earned[1, queries] = precision[:, 0], average
        # The second shape would have been the first, and half of that difference is owed to each.
        to_others[0].index_add_(
            0, ranking[:, 0], (relevant[:, 0] - relevant[:, 1]) * (retrieved[:, 0] == 1) / 2
        )
        owed = average[:, None] - _average_without_each(relevant, precision, retrieved)
        to_others[1].index_add_(0, ranking.flatten(), owed.nan_to_num(0, 0, 0).flatten())
    return {
        name: ShapeScores(earned[row, :, None].numpy(), answerable[:, None].numpy(), to_others[row].numpy())
        for row, name in enumerate(("nn", "map"))
    }


def _average_without_each(relevant: Tensor, precision: Tensor, retrieved: Tensor) -> Tensor:
    """Return the average precisions (Q, n) that the rankings (Q, n) would have without each shape."""

    def after(values: Tensor) -> Tensor:
        return values.sum(1, keepdim=True) - values.cumsum(1)

    # Every later hit moves up one place, and has one hit fewer before it if the shape was one.
    step = relevant / (retrieved - 1).clamp(min=1)
    total = (precision * relevant).sum(1, keepdim=True) + after(precision * step)
    return (total - relevant * (precision + after(step))) / (relevant.sum(1, keepdim=True) - relevant)
