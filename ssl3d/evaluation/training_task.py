"""What the tasks that train share: a recipe, and the way into the one loop."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import model_validator

from ssl3d import training
from ssl3d.core.settings import Unhashed
from ssl3d.data import Batch, InMemory
from ssl3d.evaluation.task import Evaluation, Task
from ssl3d.pretexts import Objective
from ssl3d.runs import Folder
from ssl3d.training import EngineSettings, TrainSettings


class TrainingTask(Task):
    """A task that trains a network. Every rank calls `run`, and rank 0 scores the last step's weights."""

    train: TrainSettings
    """The optimisation, as in pretraining. The task's own recipe replaces the defaults."""
    engine: Annotated[EngineSettings, Unhashed] = EngineSettings()
    """The engine, as in pretraining."""

    @classmethod
    @abstractmethod
    def recipe(cls, protocol: str) -> dict[str, Any]:
        """Return the `train` settings. `protocol` is that of a `ProtocolTask`, and else `standard`."""

    @classmethod
    def recipe_for(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the recipe under the user's other `values`."""
        return cls.recipe(values.get("protocol") or "standard")

    @model_validator(mode="before")
    @classmethod
    def _over_recipe(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {**values, "train": TrainSettings.from_recipe(cls.recipe_for(values), values.get("train", {}))}

    def identity(self) -> dict[str, Any]:
        # Epochs become steps only when the shapes have been chosen, which planning does not wait for.
        return super().identity() | {"epochs": self.train.epochs}

    def fit(
        self, evaluation: Evaluation, objective: Objective, shapes: Batch, folder: Folder, seed: int
    ) -> None:
        source = InMemory(shapes)
        settings = self.train.resolved(source.size)
        training.train(
            objective,
            source,
            settings,
            engine=self.engine,
            seed=seed,
            workspace=evaluation.workspace,
            folder=folder,
            world=evaluation.world,
        )
