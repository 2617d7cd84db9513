"""`mlflow.pyfunc.load_model` imports this module to load an encoder. Exported models name it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ssl3d.inference.embedding import embed
from ssl3d.inference.inputs import Given
from ssl3d.models import open_model


@dataclass(frozen=True)
class MlflowEncoder:
    folder: str

    def predict(self, shapes: Given, params: dict[str, Any] | None = None) -> np.ndarray:
        """Return the features (n, D) of an array (n, N, 3), of arrays (N, 3) or of files, as `embed` does."""
        return embed(self.folder, shapes).features


def _load_pyfunc(folder: str) -> MlflowEncoder:
    """Return the model. MLflow's documentation requires this name of a `loader_module`'s function."""
    open_model(folder).verify()
    return MlflowEncoder(folder)
