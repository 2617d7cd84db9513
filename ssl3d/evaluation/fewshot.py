"""Few-shot classification: a fine-tuning on each of ten small episodes (Oyarzun, 2024)."""

import shutil
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from pydantic import Field, PositiveInt

from ssl3d.core.settings import derive_seed
from ssl3d.core.workspace import Workspace
from ssl3d.data import DatasetInfo
from ssl3d.evaluation.finetune import RECIPE, ClassifierTask
from ssl3d.evaluation.leaks import shape_keys
from ssl3d.evaluation.task import Describe, Evaluation, Result, Task
from ssl3d.features.shapes import Shapes
from ssl3d.runs import Folder
from ssl3d.runs.shape_scores import ShapeScores
from ssl3d.training import NotApplicable

Episode = tuple[Shapes, Shapes]
"""An episode's training and test shapes, whose classes are numbered within the episode."""

_PUBLISHED_QUERIES = 20


class FewShot(ClassifierTask):
    ways: int = Field(5, ge=2)
    """The number of classes in a fold."""
    shots: PositiveInt = 10
    """The number of training shapes of each class."""
    queries: PositiveInt = _PUBLISHED_QUERIES
    """The number of test shapes of each class."""
    folds: PositiveInt = 10
    """The number of folds, each of which is fine-tuned on its own."""

    @classmethod
    def recipe(cls, protocol: str) -> dict[str, Any]:
        return RECIPE | {"epochs": 150, "warmup": 10 / 150}

    def variant(self, protocol: Task) -> list[str]:
        return [self._size, *super().variant(protocol.replace(ways=self.ways, shots=self.shots))]

    def source(self, workspace: Workspace, describe: Describe) -> DatasetInfo:
        """Return the published folds, where they are packed as `<dataset>-fewshot`."""
        published = f"{self.dataset}-fewshot"
        if workspace.dataset(published).is_dir() and self._is_published(
            data := describe(workspace, published)
        ):
            return data
        return super().source(workspace, describe)

    def check(self, data: DatasetInfo) -> None:
        if self.limit and self.limit < self.ways:
            raise NotApplicable(f"limit={self.limit} leaves some of {self.ways} ways no shape. Raise it.")
        if self._is_published(data):
            return
        super().check(data)
        too_few = data.splits["train"] + data.splits.get("val", 0) < self.ways * self.shots
        if self.split == "test":
            too_few |= data.splits["test"] < self.ways * self.queries
        if too_few or len(data.classes) < self.ways:
            raise self._too_small()

    def keeps_few_classes(self, data: DatasetInfo) -> bool:
        return False  # The limit applies within an episode.

    def run(self, evaluation: Evaluation) -> Result:
        episodes, folds = self.episodes(evaluation), []
        for fold, episode in enumerate(episodes):
            folder = Folder(evaluation.folder.path / "folds" / str(fold))
            stored = evaluation.world.on_main(folder.result)
            folds.append(stored or self._run_fold(evaluation, episode, fold, folder))
        accuracies = [fold["metrics"]["accuracy"] for fold in folds]
        result = {
            "metrics": {"accuracy": float(np.mean(accuracies)), "accuracy_std": float(np.std(accuracies))},
            "fold_accuracies": accuracies,
            "published_folds": self._is_published(evaluation.dataset.info),
            "train_shapes": len(episodes[0][0]),
            "test_shapes": len(episodes[0][1]),
        }
        if all("hits" in fold for fold in folds):  # 0.1.0 did not keep them.
            queries = [episode[1] for episode in episodes]
            result |= _by_shape(evaluation, queries, [fold["hits"] for fold in folds])
        return result

    def episodes(self, evaluation: Evaluation) -> list[Episode]:
        """Return the published episodes, or else seeded ones among the classes that have enough shapes."""
        if self._is_published(evaluation.dataset.info):
            return [
                (evaluation.shapes(support), evaluation.as_tested(evaluation.shapes(queries)))
                for support, queries in self._published_splits
            ]
        unlimited = replace(evaluation, task=self.replace(limit=None))  # the limit is each episode's
        train, test = unlimited.training_shapes(), unlimited.test_shapes()
        sizes = partial(np.bincount, minlength=len(evaluation.classes))
        eligible = np.flatnonzero((sizes(train.labels) >= self.shots) & (sizes(test.labels) >= self.queries))
        if len(eligible) < self.ways:
            raise self._too_small()
        episodes = []
        for fold in range(self.folds):
            random = np.random.default_rng(derive_seed("episode", self.ways, fold))
            classes = np.sort(random.choice(eligible, self.ways, replace=False))
            support = _draw(train, classes, self.shots, random)
            queries = _draw(test, classes, self.queries, random)
            episodes.append((support.at_most(self.limit), queries.at_most(self.limit)))
        return episodes

    def _run_fold(self, evaluation: Evaluation, episode: Episode, fold: int, folder: Folder) -> Result:
        support, queries = episode
        if evaluation.world.is_main:
            evaluation.folder.write(
                "progress", {"step": fold, "steps": self.folds, "metrics": {}, "collapsed": False}
            )
        seed = derive_seed(evaluation.seed, fold)
        torch.manual_seed(seed)
        objective = self.objective(evaluation, self.ways)
        view, device = evaluation.view, evaluation.world.device
        clouds = support.clouds(replace(view, points=evaluation.dataset.info.points), device)
        shapes = {"points": torch.cat(list(clouds)), "label": torch.from_numpy(support.labels)}
        self.fit(evaluation, objective, shapes, folder, seed)

        def score() -> Result:
            clouds = torch.cat(list(queries.clouds(view, device)))
            guesses = objective.classifier.eval().outputs(clouds).argmax(1)
            hits = guesses.numpy() == queries.labels
            result = {"metrics": {"accuracy": float(hits.mean())}, "hits": hits.tolist()}
            folder.write("result", result)
            shutil.rmtree(folder.checkpoints, ignore_errors=True)
            return result

        return evaluation.world.on_main(score)

    @property
    def _size(self) -> str:
        return f"{self.ways}w{self.shots}s"

    @property
    def _published_splits(self) -> list[tuple[str, str]]:
        return [(f"{self._size}-{fold}-train", f"{self._size}-{fold}-test") for fold in range(self.folds)]

    def _is_published(self, data: DatasetInfo) -> bool:
        usual = self.split == "test" and self.queries == _PUBLISHED_QUERIES
        return usual and all(split in data.splits for pair in self._published_splits for split in pair)

    def _too_small(self) -> NotApplicable:
        return NotApplicable(
            f"'{self.dataset}' has fewer than {self.ways} classes with {self.shots} training "
            f"and {self.queries} {self.split} shapes each. Lower ways, shots or queries."
        )


def _by_shape(evaluation: Evaluation, queries: list[Shapes], hits: list[list[bool]]) -> Result:
    """Return the accuracy with a row for each shape and a group for each fold, since folds share shapes."""
    dataset = evaluation.dataset
    splits = list(dict.fromkeys(split for fold in queries for split in fold.splits))
    sizes = [dataset.info.splits[split] for split in splits]
    rows = np.concatenate([sum(sizes[: splits.index(fold.splits[0])]) + fold.rows for fold in queries])
    folds = np.repeat(np.arange(len(queries)), [len(fold) for fold in queries])
    # Each published fold stores its own copy of a shape.
    keys = np.concatenate([shape_keys(evaluation.workspace, dataset, split) for split in splits])
    _, firsts, shapes = np.unique(keys[rows], axis=0, return_index=True, return_inverse=True)
    earned, possible = np.zeros((2, len(firsts), len(queries)))
    np.add.at(earned, (shapes, folds), np.concatenate(hits))
    np.add.at(possible, (shapes, folds), 1)
    return {"by_shape": {"accuracy": ShapeScores(earned, possible)}, "tested": (splits, rows[firsts])}


def _draw(shapes: Shapes, classes: np.ndarray, count: int, random: np.random.Generator) -> Shapes:
    drawn = [random.choice(np.flatnonzero(shapes.labels == label), count, replace=False) for label in classes]
    chosen = shapes.pick(np.sort(np.concatenate(drawn)))
    return replace(chosen, labels=classes.searchsorted(chosen.labels))
