"""What a model has learnt from and how it scored, as the workspace around its folder tells it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from ssl3d.core.errors import BadInput, Damaged
from ssl3d.core.workspace import Workspace
from ssl3d.data import describe
from ssl3d.data.terms import source_and_terms
from ssl3d.models.store import Model
from ssl3d.runs import Folder, Record
from ssl3d.runs.lineage import without_step

_UNKNOWN = "Not known: ask the author"


class Lesson(NamedTuple):
    use: str
    name: str
    source: str
    terms: str


class TaskScores(NamedTuple):
    dataset: str
    task: str
    """The task's name, with the settings that set it apart."""
    split: str
    metrics: dict[str, float]


@dataclass(frozen=True)
class Provenance:
    lessons: list[Lesson] = field(default_factory=list)
    """The stages of its training, from the first to the last."""
    scores: list[TaskScores] = field(default_factory=list)


def provenance_of(model: Model) -> Provenance | None:
    """Return how a model was trained and what it scored, or None if it lies in no run's folder."""
    owners = [x for x in map(Folder, model.folder.parents[:2]) if _holds(x, model)]
    if not owners:
        return None
    owner, record = owners[0], owners[0].record()
    if "task" not in record.settings:
        workspace = Workspace(owner.path.parents[1])
        scored = [x for x in owner.evaluations() if _scores_these_weights(x, owner, model)]
        lessons = list(_pretraining(workspace, record))
        if model.folder == owner.twin:
            lessons = [
                x._replace(use="BatchNorm's statistics alone") if x.use.startswith("Pretraining") else x
                for x in lessons
            ]
        return Provenance(lessons, [x for folder in scored for x in _scores(folder)])
    workspace = Workspace(owner.path.parents[3 if record.run else 1])
    before = _started_from(workspace, record.run or "", "an exported model")
    fingerprint = (owner.result() or {}).get("fingerprint")
    last = _datasets(
        workspace, f"Training by {record.settings['task']}", record.settings["dataset"], fingerprint
    )
    return Provenance([*before, *last], list(_scores(owner)))


def _holds(owner: Folder, model: Model) -> bool:
    is_inside = model.folder in (owner.model, owner.twin) or model.folder.parent == owner.snapshots
    return is_inside and len(owner.path.parents) > 1 and owner.read("record") is not None


def _started_from(workspace: Workspace, name: str, label: str) -> Iterator[Lesson]:
    run = Folder(workspace.runs / name.partition("@")[0])
    if run.path.parent == workspace.runs and run.read("record"):
        yield from _pretraining(workspace, run.record())
    else:
        yield Lesson("Starting weights", label, "Another model", "Those of that model and of its data")


def _pretraining(workspace: Workspace, run: Record) -> Iterator[Lesson]:
    if init := run.settings.get("init"):
        yield from _started_from(workspace, init["name"], init["label"])
    if (dataset := run.settings["dataset"]) != "none":
        use = f"Pretraining by {run.settings['pretext']['name']}"
        yield from _datasets(workspace, use, dataset, run.identity.get("data", {}).get("fingerprint"))


def _datasets(workspace: Workspace, use: str, name: str, fingerprint: str | None) -> list[Lesson]:
    """Return a lesson for each member. A name that has come to mean other data says nothing of the terms."""
    with suppress(BadInput, Damaged, OSError):
        if (data := describe(workspace, name)).fingerprint == fingerprint:
            members = [describe(workspace, member) for member in data.origin.get("mixture", [name])]
            return [Lesson(use, member.name, *source_and_terms(member)) for member in members]
    return [Lesson(use, name, "Removed or changed since", _UNKNOWN)]


def _scores_these_weights(evaluation: Folder, run: Folder, model: Model) -> bool:
    if not (result := evaluation.result()):
        return False
    # Results of 0.1.0 name no weights, and are all of the run's model.
    return (
        result["weights_sha256"] == model.sha256 if "weights_sha256" in result else model.folder == run.model
    )


def _scores(evaluation: Folder) -> Iterator[TaskScores]:
    metrics = (evaluation.result() or {}).get("metrics", {})
    if numbers := {name: x for name, x in metrics.items() if isinstance(x, int | float)}:
        record = evaluation.record()
        dataset, _, task = without_step(record).partition("/")
        yield TaskScores(dataset, task, record.settings.get("split") or "test", numbers)
