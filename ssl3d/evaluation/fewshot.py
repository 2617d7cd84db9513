"""Few-shot classification: a full fine-tuning on each of ten small episodes (Oyarzun, 2024)."""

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
from ssl3d.evaluation.finetune import RECIPE, Classification
from ssl3d.evaluation.networks import Classifier
from ssl3d.evaluation.shapes import Shapes
from ssl3d.evaluation.task import Describe, Result, Task, Trial
from ssl3d.evaluation.training_task import TrainingTask
from ssl3d.runs import Folder
from ssl3d.training import NotApplicable

Episode = tuple[Shapes, Shapes]
"""Support and queries, with labels that count within the episode."""

_PUBLISHED_QUERIES = 20


class FewShot(TrainingTask):
    ways: int = Field(5, ge=2)
    shots: PositiveInt = 10
    queries: PositiveInt = _PUBLISHED_QUERIES
    """Of each class."""
    folds: PositiveInt = 10

    @classmethod
    def recipe(cls, dataset: str) -> dict[str, Any]:
        return RECIPE | {"epochs": 150, "warmup": 10 / 150}

    def variant(self, protocol: Task) -> list[str]:
        return [self._size, *super().variant(protocol.replace(ways=self.ways, shots=self.shots))]

    def source(self, workspace: Workspace, describe: Describe) -> DatasetInfo:
        """The published folds, where they are packed as `<dataset>-fewshot`."""
        published = f"{self.dataset}-fewshot"
        if (workspace.datasets / published).is_dir() and self._is_published(
            data := describe(workspace, published)
        ):
            return data
        return super().source(workspace, describe)

    def check(self, data: DatasetInfo) -> None:
        if self._is_published(data):
            return
        super().check(data)
        too_few = data.splits["train"] + data.splits.get("val", 0) < self.ways * self.shots
        if self.split == "test":
            too_few |= data.splits["test"] < self.ways * self.queries
        if too_few or len(data.classes) < self.ways:
            raise self._too_small()

    def run(self, trial: Trial) -> Result:
        episodes, accuracies = self.episodes(trial), []
        for fold, episode in enumerate(episodes):
            folder = Folder(trial.folder.path / "folds" / str(fold))
            result = trial.world.on_main(folder.result) or self._run_fold(trial, episode, fold, folder)
            accuracies.append(result["metrics"]["accuracy"])
        return {
            "metrics": {"accuracy": float(np.mean(accuracies)), "accuracy_std": float(np.std(accuracies))},
            "fold_accuracies": accuracies,
            "published_folds": self._is_published(trial.dataset.info),
            "train_shapes": len(episodes[0][0]),
            "test_shapes": len(episodes[0][1]),
        }

    def episodes(self, trial: Trial) -> list[Episode]:
        """The published episodes, or else seeded ones among the classes that have enough shapes."""
        if self._is_published(trial.dataset.info):
            return [
                (trial.shapes(support), trial.shapes(queries)) for support, queries in self._published_splits
            ]
        unlimited = replace(trial, task=self.replace(limit=None))  # the limit is each episode's
        train, test = unlimited.training_shapes(), unlimited.test_shapes()
        sizes = partial(np.bincount, minlength=len(trial.classes))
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

    def _run_fold(self, trial: Trial, episode: Episode, fold: int, folder: Folder) -> Result:
        support, queries = episode
        if trial.world.is_main:
            trial.folder.write(
                "progress", {"step": fold, "steps": self.folds, "metrics": {}, "collapsed": False}
            )
        seed = derive_seed(trial.seed, fold)
        torch.manual_seed(seed)
        classifier = Classifier(trial.model.encoder(), self.ways)
        shapes = support.read({"points"}, trial.dataset.info.points) | {
            "label": torch.from_numpy(support.labels)
        }
        self.fit(trial, Classification(classifier, trial.points), shapes, folder, seed)

        def score() -> Result:
            guesses = classifier.eval().outputs(queries.read({"points"}, trial.points)["points"]).argmax(1)
            result = {"metrics": {"accuracy": float((guesses.numpy() == queries.labels).mean())}}
            folder.write("result", result)
            shutil.rmtree(folder.checkpoints, ignore_errors=True)
            return result

        return trial.world.on_main(score)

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


def _draw(shapes: Shapes, classes: np.ndarray, count: int, random: np.random.Generator) -> Shapes:
    drawn = [random.choice(np.flatnonzero(shapes.labels == label), count, replace=False) for label in classes]
    chosen = shapes.pick(np.sort(np.concatenate(drawn)))
    return replace(chosen, labels=classes.searchsorted(chosen.labels))
