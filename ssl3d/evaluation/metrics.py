"""From predictions to scores."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

_SIMILARITIES_AT_ONCE = 2**22


def classification_scores(
    guesses: np.ndarray, truth: np.ndarray, classes: int
) -> tuple[dict[str, float], np.ndarray]:
    """The metrics, and the confusion matrix with a row for each true class."""
    confusion = np.bincount(truth * classes + guesses, minlength=classes**2).reshape(classes, classes)
    present = confusion.any(1)
    recall = confusion.diagonal()[present] / confusion.sum(1)[present]
    return {"accuracy": float((guesses == truth).mean()), "class_accuracy": float(recall.mean())}, confusion


def shape_iou(guess: np.ndarray, truth: np.ndarray, parts: Sequence[int]) -> float:
    """The mean over the category's `parts`. One that is absent from both truth and guess scores 1."""
    guessed, true = guess[:, None] == parts, truth[:, None] == parts
    both, either = (guessed & true).sum(0), (guessed | true).sum(0)
    return float(np.where(either > 0, both / either.clip(1), 1).mean())


def segmentation_scores(
    guesses: np.ndarray,
    truth: np.ndarray,
    labels: np.ndarray,
    classes: Sequence[str],
    class_parts: Sequence[Sequence[int]],
) -> dict[str, Any]:
    """`metrics` and `categories` for parts (n, N). Categories without a shape stay out of the class mean."""
    ious = np.array([shape_iou(guesses[i], truth[i], class_parts[label]) for i, label in enumerate(labels)])
    mious = {int(label): float(ious[labels == label].mean()) for label in np.unique(labels)}
    metrics = {
        "point_accuracy": float((guesses == truth).mean()),
        "instance_miou": float(ious.mean()),
        "class_miou": float(np.mean(list(mious.values()))),
    }
    categories = {}
    for label, miou in mious.items():
        name = classes[label]
        metrics[f"miou_{name}" if re.fullmatch(r"[\w-]{1,60}", name) else f"miou.{label}"] = miou
        categories[name] = {"miou": miou, "shapes": int((labels == label).sum())}
    return {"metrics": metrics, "categories": categories}


def retrieval_scores(features: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Top-1 precision and average precision of each shape that has another of its class.

    All others are ranked by cosine. Tied shapes share the precision at the end of their tie, as in
    scikit-learn, so the order in which they are stored earns nothing.
    """
    # Once rounded, equal features tie exactly, wherever they stand in the product.
    unit, classes = F.normalize(torch.tensor(features, dtype=torch.float64)), torch.from_numpy(labels)
    answerable = (classes.bincount()[classes] > 1).nonzero()[:, 0]
    nearest, average = [], []
    for queries in answerable.split(max(1, _SIMILARITIES_AT_ONCE // len(unit))):
        distance = (1 - unit[queries] @ unit.T).round(decimals=12)
        distance[torch.arange(len(queries)), queries] = torch.inf
        distance, ranking = distance.sort(1)
        relevant = (classes[ranking] == classes[queries, None])[:, :-1].double()
        retrieved = torch.searchsorted(distance, distance, right=True)[:, :-1]
        precision = relevant.cumsum(1).gather(1, retrieved - 1) / retrieved
        nearest.append(precision[:, 0].clone())
        average.append((precision * relevant).sum(1) / relevant.sum(1))
    return torch.cat(nearest).numpy(), torch.cat(average).numpy()
