"""What all downstream tasks share: their settings, and the evaluation in which a task meets a model."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self, TypeVar

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from ssl3d.core.errors import WorkFailed
from ssl3d.core.registry import Component
from ssl3d.core.settings import Settings
from ssl3d.core.wording import counted
from ssl3d.core.workspace import Workspace
from ssl3d.data import Dataset, DatasetInfo, open_dataset
from ssl3d.features.preprocessing import Preprocessing
from ssl3d.features.shapes import Shapes
from ssl3d.geometry import Rotation
from ssl3d.models import Model
from ssl3d.runs import Folder
from ssl3d.runs.shape_scores import ShapeScores, means
from ssl3d.training import NotApplicable, World

T = TypeVar("T")
Describe = Callable[[Workspace, str], DatasetInfo]
Result = dict[str, Any]
"""A task's `metrics`, and the details that a reader needs to judge them."""

USUAL_POINTS = 1024
_HELD_OUT = 0.2
_UNTURNED = (("rotate", "none"), ("test_rotate", None))
_SHAPES_PER_KEPT_CLASS = 4


class Task(Component):
    """A downstream task. A subclass declares its settings as fields, and overrides `run`."""

    dataset: str
    """One packed or generated dataset. Its `val` split, if it has one, counts as training data."""
    limit: int | None = Field(None, ge=2)
    """The most shapes to take from each split, for a quick look.

    Below the number of classes, or twice that for `validation`, it keeps the `limit`/4 largest classes.
    """
    split: Literal["test", "validation", "all"] = "test"
    """`validation` scores on a fifth of the training shapes and never reads the test split: use it to tune.

    With `all`, `finetune` and `partseg` learn from every split and give a model but no score, and
    `score` and `robustness` take every shape.
    """
    points: PositiveInt | None = None
    """The number of points in a cloud. By default it is the protocol's, capped at what is stored.

    A model that was pretrained on fewer than 1,024 points keeps its number.
    """
    seed: NonNegativeInt | None = None
    """The seed of heads, augmentation, batch order, votes, the folds that choose C, and projections.

    By default it is the run's, and 0 for an exported model.
    """
    rotate: Rotation = "none"
    """Turn training and test shapes at random: about the `up` axis, or to `any` orientation.

    Tasks that train turn each view anew.
    """
    test_rotate: Rotation | None = None
    """Turn the test shapes otherwise than `rotate` does.

    `test_rotate=any` alone shows what a model that knows only upright shapes loses.
    """

    takes_all_shapes: ClassVar[bool] = False
    """Whether the task accepts `split=all`."""

    @model_validator(mode="after")
    def _has_its_split(self) -> Self:
        if self.split == "all" and not self.takes_all_shapes:
            raise ValueError(f"{self.name} gives only a score, which needs test shapes. Leave out split=all")
        return self

    @model_validator(mode="before")
    @classmethod
    def _one_spelling(cls, values: dict[str, Any]) -> dict[str, Any]:
        return (
            {**values, "test_rotate": None}
            if values.get("test_rotate") == values.get("rotate", "none")
            else values
        )

    def identity(self) -> dict[str, Any]:
        # Not through `as_before`, which a subclass may replace.
        return {key: value for key, value in super().identity().items() if (key, value) not in _UNTURNED}

    @abstractmethod
    def run(self, evaluation: "Evaluation") -> Result:
        """Score the evaluation's model, and return `evaluation.result(...)` or any dict with `metrics`.

        Unless the task trains, only rank 0 calls this, and calls it again for the twin and for `surfels`.
        """

    @property
    def fields(self) -> frozenset[str]:
        """The fields that the dataset must hold."""
        return frozenset({"points", "label"})

    @property
    def splits(self) -> set[str]:
        """The splits that the dataset must have."""
        return {"train", "test"} if self.split == "test" else {"train"}

    @property
    def protocol_points(self) -> int:
        return USUAL_POINTS

    def source(self, workspace: Workspace, describe: Describe) -> DatasetInfo:
        """Return the dataset that is read."""
        return describe(workspace, self.dataset)

    def defaults(self, data: DatasetInfo) -> dict[str, Any]:
        """Return the settings that the dataset's manifest decides, unless the user gives them."""
        return {}

    def check(self, data: DatasetInfo) -> None:
        """Refuse a dataset whose manifest shows that the task cannot work."""
        if lacking := self.splits - data.splits.keys():
            remedy = "Set split=validation" if "train" in data.splits else "Choose another dataset"
            remedy += ", or split=all for a model without a score" * (
                "train" in data.splits and self.takes_all_shapes
            )
            raise NotApplicable(f"'{data.name}' has no {min(lacking)} split for {self.name}. {remedy}.")
        if "label" in self.fields and len(data.classes) < 2:
            raise NotApplicable(
                f"{self.name} needs two classes, and '{data.name}' has one. Pack a folder for each class."
            )

    def keeps_few_classes(self, data: DatasetInfo) -> bool:
        """Tell whether the limit is too low to give every class a shape to learn from and one to test on."""
        return self.limit is not None and self.limit < len(data.classes) * (
            2 if self.split == "validation" else 1
        )

    def revisions(self, data: DatasetInfo) -> list[str]:
        """Name the changes since 0.1.0 that alter the result on `data`. They enter the evaluation's id."""
        return ["few-classes"] * self.keeps_few_classes(data)

    def variant(self, protocol: "Task") -> list[str]:
        """Return the words after the task in an evaluation's name: its departures from the protocol."""
        return sorted(_departures(self, protocol), key=lambda word: not word.endswith("pct"))


def _departures(settings: Settings, usual: Settings) -> Iterator[str]:
    hashed = settings.identity()
    for key, value in settings:
        if key not in hashed and key != "epochs":  # which training tasks hash themselves
            continue
        if isinstance(value, Settings):
            yield from _departures(value, getattr(usual, key))
        elif value is not None and value != getattr(usual, key):
            yield _word(key, value)


def _word(key: str, value: Any) -> str:
    if isinstance(value, bool):
        return key if value else f"no_{key}"
    if isinstance(value, str):
        return f"{key}_{value}" if key.endswith(("rotate", "augment")) else value
    if isinstance(value, list | tuple):
        return "_".join([key, *(_word("", item) for item in value)])
    if key == "labels":
        return f"{100 * value:.10g}pct"
    return f"{key}{value:.15g}".replace("+", "")


@dataclass(frozen=True)
class Evaluation:
    """What a task's `run` is given: the model to score, the shapes, and the folder to write to."""

    task: Task
    model: Model
    dataset_name: str
    workspace: Workspace
    folder: Folder
    world: World
    is_baseline: bool = False
    """Whether the model is a twin or `surfels`, of which only the scores are wanted."""
    excluded: Shapes | None = None
    """Test shapes that the task leaves out for a reason that it notes itself."""

    @cached_property
    def dataset(self) -> Dataset:
        return open_dataset(self.workspace, self.dataset_name)

    @property
    def points(self) -> int:
        assert self.task.points is not None
        return self.task.points

    @property
    def seed(self) -> int:
        assert self.task.seed is not None
        return self.task.seed

    @property
    def view(self) -> Preprocessing:
        """The default preprocessing, which takes the first `points` of each shape and the model's inputs."""
        return Preprocessing(self.points, inputs=self.model.card.encoder.inputs)

    @property
    def classes(self) -> list[str]:
        return self.dataset.info.classes or ["shape"]

    def try_on_main(self, work: Callable[[], T]) -> T:
        """Let rank 0 do `work`. An `OSError` becomes a `WorkFailed` on all ranks, which they can survive."""

        def attempt() -> T:
            try:
                return work()
            except OSError as error:
                raise WorkFailed(f"{error}.") from error

        return self.world.on_main(attempt)

    def shapes(self, *splits: str) -> Shapes:
        """Return the shapes of those `splits` that the dataset has, within the limit."""
        data, limit = self.dataset.info, self.task.limit
        shapes = Shapes.of(self.dataset, [split for split in splits if split in data.splits])
        if limit and self.task.keeps_few_classes(data):
            sizes = np.bincount(self.dataset.labels("train" if "train" in data.splits else "test"))
            largest = (-sizes).argsort(kind="stable")[: max(2, limit // _SHAPES_PER_KEPT_CLASS)]
            shapes = shapes.pick(np.isin(shapes.labels, largest))
        return replace(shapes.at_most(limit), rotate=self.task.rotate)

    def as_tested(self, shapes: Shapes) -> Shapes:
        """Return `shapes`, turned as test shapes are."""
        return replace(shapes, rotate=self.task.test_rotate or self.task.rotate)

    def training_shapes(self) -> Shapes:
        """Return the shapes to learn from, as the task's `split` and `limit` choose them."""
        if self.task.split == "all":
            return self.shapes("train", "val", "test")
        known = self.shapes("train", "val")
        return known if self.task.split == "test" else known.fraction(1 - _HELD_OUT, "validation")

    def test_shapes(self) -> Shapes:
        """Return the shapes to score on. Under `split=validation` those are held-out training shapes."""
        if self.task.split != "validation":
            return self.as_tested(
                self.shapes("test") if self.task.split == "test" else self.training_shapes()
            )
        held_out = self.shapes("train", "val").without(self.training_shapes())
        if not held_out:
            raise NotApplicable(
                f"'{self.task.dataset}' has too few shapes of each class to hold any out for validation. "
                "Raise the limit, or add shapes."
            )
        return self.as_tested(held_out)

    def taught_shapes(self, fewest_classes: int = 2) -> tuple[Shapes, Shapes]:
        """Return the training shapes, and those test shapes whose class occurs among them."""
        train, test = self.training_shapes(), self.test_shapes()
        test = test.pick(np.isin(test.labels, train.labels))
        if (shared := len(np.unique(test.labels))) < fewest_classes:
            raise NotApplicable(
                f"{self.task.name} needs {'two classes' if fewest_classes > 1 else 'a class'} with both "
                f"training and {self.task.split} shapes, and '{self.task.dataset}' has {shared}. "
                "Give each class shapes in both splits, or raise the limit."
            )
        return train, test

    def result(self, test: Shapes, scores: Mapping[str, ShapeScores]) -> Result:
        """Return the result for each metric's `scores` on the shapes `test`, and note any that were left out.

        Besides the `metrics` it holds the scores by shape and which shapes those are. `evaluating.py` takes
        both out again, for the report's intervals and for the check for leaks.
        """
        result: Result = {"metrics": means(scores), "test_shapes": len(test)}
        left_out = self.test_shapes().without(test)
        if left_out := left_out.without(self.excluded) if self.excluded else left_out:
            names = ", ".join(self.classes[label] for label in np.unique(left_out.labels)[:5])
            result["notes"] = [
                f"Left out {counted(len(left_out), 'test shape')} without a label that training taught, "
                f"of: {names}."
            ]
        return result | {"by_shape": dict(scores), "tested": (list(test.splits), test.rows)}
