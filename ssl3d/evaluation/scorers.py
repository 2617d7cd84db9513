"""A trained classifier or segmenter on test shapes, whose classes it knows by name."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ssl3d.data import DatasetInfo
from ssl3d.evaluation.metrics import classification_scores, confusion_matrix, part_overlaps, shape_ious
from ssl3d.evaluation.task import Evaluation, Result
from ssl3d.features.preprocessing import Preprocessing
from ssl3d.features.shapes import Shapes, stratified
from ssl3d.geometry import take
from ssl3d.models import Model
from ssl3d.models.networks import CLOUDS_AT_ONCE, best_part, part_count, trained
from ssl3d.runs.shape_scores import ShapeScores
from ssl3d.training import NotApplicable

UNLABELLED = -1
_MOST_PICTURES = 8
_NO_CLASSES: tuple[list[str], ...] = ([], ["all"], ["shape"])
"""The placeholder for the class names of a dataset that has no classes."""


def matched_classes(classes: Sequence[str], known: Sequence[str]) -> np.ndarray:
    """Return the index in `known` of each of a dataset's `classes`, or -1. Case counts only in a tie."""
    if len(classes) <= 1 == len(known) and (list(classes) in _NO_CLASSES or list(known) in _NO_CLASSES):
        return np.zeros(1, int)
    exact = {name: index for index, name in enumerate(known)}
    folded = {name.casefold(): index for name, index in exact.items()}
    return np.array([exact.get(name, folded.get(name.casefold(), -1)) for name in classes or ["shape"]])


def follows_shapenetpart(data: DatasetInfo) -> bool:
    return data.comes_from("ShapeNetPart", "DensePoint") or "generator" in data.origin


class Scorer(ABC):
    clouds: Tensor
    """The test shapes (n, N, C), as the network takes them."""
    headline: str

    def __init__(self, evaluation: Evaluation, model: Model, test: Shapes) -> None:
        self.evaluation, self.head, self.test = evaluation, model.card.head, test
        self.network = trained(model).to(evaluation.world.device)
        self._known_as = matched_classes(evaluation.dataset.info.classes, self.head["classes"])

    @property
    def labels(self) -> np.ndarray:
        """The test shapes' classes (n,), as the network numbers them."""
        return self._known_as[self.test.labels]

    @abstractmethod
    def score(self, clouds: Tensor, origins: Tensor) -> ShapeScores:
        """Return the headline for changed `clouds`. `origins` (n, M) are their points' indices, or -1."""

    @abstractmethod
    def result(self) -> Result:
        """Return all scores of the unchanged clouds, and draw the picture."""


class ClassifierScorer(Scorer):
    headline = "accuracy"

    def __init__(
        self, evaluation: Evaluation, model: Model, test: Shapes, view: Preprocessing | None = None
    ) -> None:
        """Read the test clouds. If `view` takes more farthest points than are tested, `surplus` has all."""
        super().__init__(evaluation, model, test)
        if view is None:
            view = replace(Preprocessing.of(model.card), points=evaluation.points)
            view = replace(view, farthest_of=view.farthest_of and max(view.farthest_of, view.points))
        view = view.within(evaluation.dataset.info.points)
        self.surplus = torch.cat(list(test.clouds(view, evaluation.world.device)))
        self.clouds = self.surplus[:, : evaluation.points]

    def score(self, clouds: Tensor, origins: Tensor) -> ShapeScores:
        return ShapeScores.of(self._guesses(clouds) == self.labels)

    def result(self, **more: ShapeScores) -> Result:
        from ssl3d.evaluation.figures import draw_confusion

        guesses, classes = self._guesses(self.clouds), self.head["classes"]
        confusion = confusion_matrix(guesses, self.labels, len(classes))
        draw_confusion(confusion, classes, self.evaluation.folder.pictures / "confusion.png")
        result = self.evaluation.result(self.test, classification_scores(guesses, self.labels) | more)
        return result | {"classes": classes, "confusion": confusion.tolist()}

    def _guesses(self, clouds: Tensor) -> np.ndarray:
        return self.network.outputs(clouds).argmax(1).numpy()


class SegmenterScorer(Scorer):
    def __init__(self, evaluation: Evaluation, model: Model, test: Shapes, unlabelled: int | None) -> None:
        super().__init__(evaluation, model, test)
        channels, task = self.network.encoder.channels, evaluation.task
        shapes = test.read({"parts", *channels.fields}, evaluation.points)
        if unlabelled is not None:
            shapes["parts"][shapes["parts"] == unlabelled] = UNLABELLED
        if not (has_labels := (shapes["parts"] != UNLABELLED).any(1)).any():
            raise NotApplicable(f"No {task.split} shape of '{task.dataset}' has a labelled point to score.")
        self.test = test.pick(has_labels.numpy())
        self.clouds, self.parts = channels.join(shapes)[has_labels], shapes["parts"][has_labels]
        self.own_parts = [self.head["class_parts"][label] for label in self.labels]
        self.is_conventional = follows_shapenetpart(evaluation.dataset.info)
        self.headline = "instance_miou" if self.is_conventional else "miou"

    def score(self, clouds: Tensor, origins: Tensor) -> ShapeScores:
        truth = take(self.parts, origins.clamp(min=0)).masked_fill(origins < 0, UNLABELLED)
        overlaps = self._overlaps(self._guesses(clouds), truth.numpy())
        return ShapeScores.of(shape_ious(overlaps, self.own_parts)) if self.is_conventional else overlaps

    def result(self) -> Result:
        guesses, truth = self._guesses(self.clouds), self.parts.numpy()
        self._draw(guesses)
        overlaps = self._overlaps(guesses, truth)
        ious = shape_ious(overlaps, self.own_parts if self.is_conventional else None)
        labelled = (truth != UNLABELLED).sum(1, keepdims=True)
        scores = {
            "point_accuracy": ShapeScores(overlaps.earned.sum(1, keepdims=True), labelled),
            "instance_miou": ShapeScores.of(ious),
            "class_miou": ShapeScores.of(ious, self.test.labels),
        }
        result = self.evaluation.result(
            self.test, scores if self.is_conventional else {"miou": overlaps} | scores
        )
        if not self.is_conventional:
            both, either = overlaps.earned.sum(0), overlaps.possible.sum(0)
            result["metrics"] |= {f"iou_{x}": float(both[x] / either[x]) for x in np.flatnonzero(either)}
        return _with_categories(result, self.evaluation.classes, self.test.labels, ious)

    def _guesses(self, clouds: Tensor) -> np.ndarray:
        logits = (row for block in clouds.split(CLOUDS_AT_ONCE) for row in self.network.outputs(block))
        return np.stack([best_part(row, own) for row, own in zip(logits, self.own_parts, strict=True)])

    def _overlaps(self, guesses: np.ndarray, truth: np.ndarray) -> ShapeScores:
        return part_overlaps(guesses, truth, max(part_count(self.own_parts), int(self.parts.max()) + 1))

    def _draw(self, guesses: np.ndarray) -> None:
        from ssl3d.core.pictures import Panel, draw_clouds

        labels, classes = self.test.labels, self.evaluation.classes
        shown = stratified(labels, _MOST_PICTURES, "pictures")
        rows = [
            [Panel(f"{classes[labels[i]]}: {title}", self.clouds[i, :, :3].float(), parts[i]) for i in shown]
            for title, parts in (("true", self.parts.numpy()), ("predicted", guesses))
        ]
        draw_clouds(rows, self.evaluation.folder.pictures / "parts.png")


def _with_categories(result: Result, classes: list[str], labels: np.ndarray, ious: np.ndarray) -> Result:
    """Add the mean IoU of each category that has test shapes."""
    result["categories"] = {}
    for label in np.unique(labels):
        name, own = classes[label], ious[labels == label]
        metric = f"miou_{name}" if re.fullmatch(r"[\w-]{1,60}", name) else f"miou.{label}"
        result["metrics"][metric] = float(own.mean())
        result["categories"][name] = {"miou": float(own.mean()), "shapes": len(own)}
    return result
