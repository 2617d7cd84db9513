"""Which runs and evaluations belong to each launched ablation."""

import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ssl3d.core.errors import Damaged, unknown
from ssl3d.core.files import read_document, write_document
from ssl3d.core.notation import read_yaml
from ssl3d.core.workspace import Workspace, checked_name

FORMAT = 1


class ListedEvaluation(BaseModel):
    id: str
    name: str


class ListedRun(BaseModel):
    id: str
    name: str
    """`encoder/pretext/dataset/seed`, and ` key=value` for each other axis. Unique in the ablation."""
    axes: dict[str, Any]
    """`encoder`, `pretext`, `dataset`, `seed`, and the dotted keys that tell it from runs with those four."""
    evaluations: list[ListedEvaluation] = []
    control: str | None = None
    """The id of the untrained run to compare it with."""


class LeftOut(BaseModel):
    """A run, or an evaluation of all runs, that was not launched."""

    name: str
    reason: str


class Listing(BaseModel):
    name: str
    runs: list[ListedRun] = []
    waiting: list[LeftOut] = []
    not_applicable: list[LeftOut] = []
    recipe: str = ""
    """A hash of the shared settings. Launches of parts of a grid add up while it stays the same."""


def ablation_names(workspace: Workspace) -> list[str]:
    return sorted(path.stem for path in workspace.ablations.glob("*.json"))


def read_ablation_file(path: Path) -> dict[str, Any]:
    """Return an ablation file's content. Unless that has a `name`, the file's name stands in."""
    return {"name": re.sub(r"[^\w.-]+", "-", path.stem).strip(".-")} | read_yaml(path)


def read_listing(workspace: Workspace, name: str) -> Listing:
    """Return the listing of the ablation that has this name, or that was launched from this file."""
    if Path(name).suffix in (".yaml", ".yml") and Path(name).is_file():
        name = str(read_ablation_file(Path(name))["name"])
    path = _file(workspace, name)
    if not path.exists():
        raise unknown("launched ablation", name, ablation_names(workspace))
    remedy = "Launch the ablation again: finished work is kept."
    try:
        return Listing.model_validate(read_document(path, version=FORMAT, remedy=remedy))
    except ValidationError:
        raise Damaged(f"{path} is damaged. {remedy}") from None


def write_listing(workspace: Workspace, listing: Listing) -> None:
    write_document(_file(workspace, listing.name), listing.model_dump(mode="json"), version=FORMAT)


def _file(workspace: Workspace, name: str) -> Path:
    return workspace.ablations / f"{checked_name('an ablation', name)}.json"
