"""A run's pictures as MLflow artifacts."""

import base64
from collections.abc import Mapping
from html import escape
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from mlflow import MlflowClient

from ssl3d.core.settings import digest
from ssl3d.runs.outcomes import Outcome

SHEET = "trained.html"


class Artifact(NamedTuple):
    name: str
    """Its path among the run's artifacts."""
    pictures: dict[str, Path]
    """The files that it shows, by their captions: one for a picture, and several for a sheet."""

    @property
    def hash(self) -> str:
        return digest(self.name, list(self.pictures))[:6]

    def upload(self, client: MlflowClient, mlflow_id: str) -> None:
        if self.name == SHEET:
            figures = "".join(_figure(caption, path) for caption, path in self.pictures.items())
            client.log_text(
                mlflow_id, f'<meta charset="utf-8"><body style="font-family: sans-serif">{figures}', SHEET
            )
        else:
            client.log_artifact(mlflow_id, self.pictures[self.name], self.name.rpartition("/")[0] or None)


def artifacts_of(outcomes: Mapping[str, Outcome]) -> list[Artifact]:
    """Return the pictures of finished work, which `outcomes` gives by its folder among the artifacts.

    Evaluations that train are many, and clusters limit the number of files, so theirs share one sheet.
    """
    artifacts, sheet = [], {}
    for folder, outcome in outcomes.items():
        for path in sorted(outcome.folder.pictures.glob("*.png")) if outcome.result else []:
            name = str(PurePosixPath(folder, path.name))
            if outcome.record.run and not outcome.is_frozen:
                sheet[name] = path
            else:
                artifacts.append(Artifact(name, {name: path}))
    return [*artifacts, Artifact(SHEET, sheet)] if sheet else artifacts


def _figure(caption: str, path: Path) -> str:
    source = f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"
    return f'<h4>{escape(caption)}</h4><img style="max-width: 100%" src="{source}">\n'
