"""What all downstream tasks share: their settings, and the trial in which one meets a model."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from ssl3d.core.registry import Component
from ssl3d.core.settings import Settings
from ssl3d.core.workspace import Workspace
from ssl3d.data import Dataset, DatasetInfo
from ssl3d.evaluation.shapes import Shapes
from ssl3d.models import Model
from ssl3d.runs import Folder
from ssl3d.training import NotApplicable, World

Describe = Callable[[Workspace, str], DatasetInfo]
Result = dict[str, Any]
"""`metrics`, and the details that a reader needs to judge them."""

USUAL_POINTS = 1024
_HELD_OUT = 0.2


class Task(Component):
    dataset: str
    limit: int | None = Field(None, ge=2)
    """The most shapes to take from each split."""
    split: Literal["test", "validation"] = "test"
    """With `validation`, a fifth of the training shapes stands in for the test split, which is not read."""
    points: PositiveInt | None = None
    """By default the protocol's number. A model that was pretrained on smaller clouds keeps its own."""
    seed: NonNegativeInt | None = None
    """By default the run's."""

    @abstractmethod
    def run(self, trial: "Trial") -> Result:
        """Called on rank 0 alone, unless the task trains."""

    @property
    def fields(self) -> frozenset[str]:
        """What the dataset must hold."""
        return frozenset({"points", "label"})

    @property
    def splits(self) -> set[str]:
        """The splits that the dataset must have."""
        return {"train", "test"} if self.split == "test" else {"train"}

    @property
    def protocol_points(self) -> int:
        return USUAL_POINTS

    def source(self, workspace: Workspace, describe: Describe) -> DatasetInfo:
        """The dataset that is read."""
        return describe(workspace, self.dataset)

    def check(self, data: DatasetInfo) -> None:
        """Refuse a dataset whose manifest shows that the task cannot work."""
        if lacking := self.splits - data.splits.keys():
            remedy = "Set split=validation" if "train" in data.splits else "Choose another dataset"
            raise NotApplicable(f"'{data.name}' has no {min(lacking)} split for {self.name}. {remedy}.")

    def variant(self, protocol: "Task") -> list[str]:
        """The words after the task in an evaluation's name: one for each departure from the protocol."""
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
        return value
    if key == "labels":
        return f"{100 * value:.10g}pct"
    return f"{key}{value:.15g}".replace("+", "")


@dataclass(frozen=True)
class Trial:
    """One task, with its points and seed settled, on one model."""

    task: Task
    model: Model
    dataset: Dataset
    workspace: Workspace
    folder: Folder
    world: World

    @property
    def points(self) -> int:
        assert self.task.points is not None
        return self.task.points

    @property
    def seed(self) -> int:
        assert self.task.seed is not None
        return self.task.seed

    @property
    def classes(self) -> list[str]:
        return self.dataset.info.classes or ["shape"]

    def shapes(self, *splits: str) -> Shapes:
        """Those of `splits` that the dataset has, within the limit."""
        present = [split for split in splits if split in self.dataset.info.splits]
        return Shapes.of(self.dataset, present).at_most(self.task.limit)

    def training_shapes(self) -> Shapes:
        known = self.shapes("train", "val")
        return known if self.task.split == "test" else known.fraction(1 - _HELD_OUT, "validation")

    def test_shapes(self) -> Shapes:
        if self.task.split == "test":
            return self.shapes("test")
        held_out = self.shapes("train", "val").without(self.training_shapes())
        if not held_out:
            raise NotApplicable(
                f"'{self.task.dataset}' has too few shapes of each class to hold any out for validation. "
                "Raise the limit, or add shapes."
            )
        return held_out
