"""Which runs and evaluations belong to each study, which is all that was launched under one name."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ssl3d.core.errors import BadInput, Damaged, unknown
from ssl3d.core.files import read_document, write_document
from ssl3d.core.locks import locked
from ssl3d.core.notation import read_yaml
from ssl3d.core.workspace import Workspace, checked_name
from ssl3d.runs.folder import Folder, Record
from ssl3d.runs.lineage import earlier_stage
from ssl3d.runs.naming import AXES, name_of, other_axes, unique, versions_of
from ssl3d.runs.versions import stored_fingerprint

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
    outdated: bool = False
    """Whether a later launch had other code for its components, or its dataset was packed anew."""
    forgotten: list[str] = []
    """The ids of evaluations in its folder that the user has taken out of this study."""

    @classmethod
    def of(cls, record: Record, written: Mapping[str, Any]) -> "ListedRun":
        """Return the entry of a run whose ablation has `written` those axes besides the main four."""
        settings = record.settings
        axes = {
            key: settings[key]["name"] if key in ("encoder", "pretext") else settings[key] for key in AXES
        }
        return cls(id=record.id, name=name_of(record.name, dict(written)), axes=axes | dict(written))

    @property
    def is_control(self) -> bool:
        return self.axes.get("pretext") == "none"

    @property
    def ids(self) -> list[str]:
        """Its own id, and then those of its evaluations."""
        return [self.id, *(evaluation.id for evaluation in self.evaluations)]


class LeftOut(BaseModel):
    """A run, or an evaluation of all runs, that was not launched."""

    name: str
    reason: str


class Listing(BaseModel):
    name: str
    runs: list[ListedRun] = []
    waiting: list[LeftOut] = []
    not_applicable: list[LeftOut] = []
    versions: dict[str, str] = {}
    """The version of each component and dataset at the last launch that used it."""

    def notice_repacks(self, workspace: Workspace) -> None:
        """Mark the runs of an earlier packing. That takes no launch, unlike a change of code."""
        datasets = {key: key.removeprefix("dataset ") for key in self.versions if key.startswith("dataset ")}
        stored = {key: x for key, name in datasets.items() if (x := stored_fingerprint(workspace, name))}
        if not stored.items() <= self.versions.items():
            self.versions |= stored
            self.rename_runs(workspace, {})

    def rename_runs(self, workspace: Workspace, known: Mapping[str, Record]) -> None:
        """Name the runs by what differs among them, and mark the outdated. `known` spares reading records."""
        records = {}
        for run in self.runs:
            with suppress(Damaged):  # A run whose folder is gone keeps its name.
                records[run.id] = known.get(run.id) or Folder(workspace.runs / run.id).record()
        axes = other_axes(list(records.values()), {run.id: run.axes for run in self.runs})
        outdated: set[str] = set()
        for run in self.runs:
            if record := records.get(run.id):
                run.outdated = any(self.versions.get(key, x) != x for key, x in versions_of(record).items())
                if run.outdated or earlier_stage(record) in outdated:
                    run.outdated = True
                    outdated.add(run.id)
                run.axes = {key: run.axes[key] for key in AXES} | axes[run.id]
                run.name = name_of(record.name, axes[run.id]) + " (outdated)" * run.outdated
        names = unique({run.id: run.name for run in self.runs})
        for run in self.runs:
            run.name = names[run.id]


def ablation_names(workspace: Workspace) -> list[str]:
    return sorted(path.stem for path in workspace.ablations.glob("*.json"))


def read_ablation_file(path: Path) -> dict[str, Any]:
    """Return an ablation file's content. Unless that has a `name`, the file's name stands in."""
    document = read_yaml(path)
    return document | {"name": document.get("name") or re.sub(r"[^\w.-]+", "-", path.stem).strip(".-")}


def read_listing(workspace: Workspace, name: str) -> Listing:
    """Return the listing of the ablation that has this name, or that was launched from this file."""
    listing = _read(_launched_file(workspace, name))
    listing.notice_repacks(workspace)
    return listing


def read_spare_listing(workspace: Workspace, name: str) -> Listing:
    """Return the copy of a listing. No other file tells which launches a study has had."""
    return _read(_spare(_file(workspace, name)))


def _read(path: Path) -> Listing:
    remedy = "Launch the ablation again: finished work is kept."
    try:
        return Listing.model_validate(read_document(path, version=FORMAT, remedy=remedy))
    except ValidationError:
        raise Damaged(f"{path} is damaged. {remedy}") from None


def write_listing(workspace: Workspace, listing: Listing) -> None:
    path, document = _file(workspace, listing.name), listing.model_dump(mode="json")
    for each in (_spare(path), path):
        write_document(each, document, version=FORMAT)


def studies_of(workspace: Workspace) -> dict[str, list[str]]:
    """Return, for the id of each listed run and evaluation, the names of the studies that have it."""
    studies = defaultdict(list)
    for name in ablation_names(workspace):
        for run in read_listing(workspace, name).runs:
            for id in run.ids:
                studies[id].append(name)
    return dict(studies)


def changing_listings(workspace: Workspace) -> AbstractContextManager[Path]:
    """Return the lock for changing listings, so that no launch undoes another's additions."""
    return locked(workspace.ablations)


def remove_runs(workspace: Workspace, name: str, ids: Collection[str]) -> Listing:
    """Take runs or evaluations out of a study, and return what is left. Their folders stay."""
    with changing_listings(workspace):
        listing = read_listing(workspace, name)
        known = {run.id: {*run.ids, *evaluation_ids(workspace, run.id)} for run in listing.runs}
        if strangers := set(ids).difference(*known.values()):
            raise BadInput(
                f"{min(strangers)} is not in {listing.name}. See `ssl3d status --ablation {name}`."
            )
        listing.runs = [run for run in listing.runs if run.id not in ids]
        for run in listing.runs:
            run.evaluations = [evaluation for evaluation in run.evaluations if evaluation.id not in ids]
            run.forgotten = sorted({*run.forgotten, *known[run.id].intersection(ids)})
            run.control = None if run.control in ids else run.control
        listing.rename_runs(workspace, {})
        write_listing(workspace, listing)
    return listing


def evaluation_ids(workspace: Workspace, run: str) -> list[str]:
    return [folder.path.name for folder in Folder(workspace.runs / run).evaluations()]


def remove_study(workspace: Workspace, name: str) -> None:
    """Delete a study's listing, even a damaged one. The folders of its runs stay."""
    path = _launched_file(workspace, name)
    with changing_listings(workspace):
        path.unlink(missing_ok=True)
        _spare(path).unlink(missing_ok=True)


def _launched_file(workspace: Workspace, name: str) -> Path:
    if Path(name).suffix in (".yaml", ".yml") and Path(name).is_file():
        name = str(read_ablation_file(Path(name))["name"])
    if not (path := _file(workspace, name)).exists():
        raise unknown("launched ablation", name, ablation_names(workspace))
    return path


def _spare(path: Path) -> Path:
    return path.with_suffix(".spare")


def _file(workspace: Workspace, name: str) -> Path:
    return workspace.ablations / f"{checked_name('an ablation', name)}.json"
