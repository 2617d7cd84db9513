"""Where a run's weights come from."""

from contextlib import suppress
from pathlib import Path

from ssl3d.core.errors import Damaged
from ssl3d.core.workspace import Workspace
from ssl3d.runs.folder import Folder, Record

GIVEN = "given"
"""The pretext of a run that only holds a copy of a model from outside, which is then treated like any run."""


def is_given(run: Record) -> bool:
    return run.settings["pretext"]["name"] == GIVEN


def is_pretrained(run: Record) -> bool:
    """Tell whether the run takes steps, as neither a control nor a given model does."""
    return run.settings["pretext"]["name"] not in ("none", GIVEN)


def earlier_stage(run: Record) -> str | None:
    """Return the id of the run that this one continues in a chain, if it is a later stage."""
    init = run.settings.get("init") or {}
    return init["name"] if init.get("is_stage") else None


def start_of(workspace: Workspace, run: Record) -> Path:
    """Return where a run keeps its copy of the weights that `init` names."""
    folder = Folder.of(workspace, run)
    return folder.model if is_given(run) else folder.start


def ancestry(workspace: Workspace, run: Record) -> list[Record]:
    """Return the run, and then those in this workspace whose weights it has come from."""
    runs = [run]
    with suppress(Damaged):  # An earlier run may have been removed.
        while (init := runs[-1].settings.get("init")) and "/" not in init["name"]:
            runs.append(Folder(workspace.runs / init["name"].partition("@")[0]).record())
    return runs


def without_step(evaluation: Record) -> str:
    """Return an evaluation's name without the `@STEP` of a snapshot, which is its protocol's name."""
    return evaluation.name.removesuffix(f"@{evaluation.settings.get('snapshot')}")


def samples_seen(run: Record, evaluation: Record) -> int:
    """Return how many clouds the run had been shown when the weights that were evaluated were saved."""
    train = run.settings["train"]
    return evaluation.settings.get("snapshot", train["steps"]) * train["batch_size"]


def history_of(run: Record) -> str:
    """Return what the run has learnt from, such as `simpleshape-10k with mae, then modelnet40`."""
    if not (init := run.settings.get("init")):
        return run.settings["dataset"]
    return init["label"] if is_given(run) else f"{init['label']}, then {run.settings['dataset']}"
