"""Where a run's weights come from."""

import logging
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ssl3d.core.errors import BadInput, Busy, Damaged
from ssl3d.core.workspace import Workspace
from ssl3d.runs.folder import Folder, Record, all_runs

log = logging.getLogger(__name__)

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


def set_aside_with_later_stages(workspace: Workspace, folders: Collection[Folder]) -> None:
    """Move runs or evaluations to `replaced/`, and with them the stages that began from those weights."""
    stages = _later_stages(workspace, {x.path.name for x in folders if x.path.parent == workspace.runs})
    for stage in stages:
        if any(part.writer() for part in [stage, *stage.evaluations()]):
            raise Busy(f"The later stage {stage.path.name} is under way. Wait, or cancel it.")
    for folder in [*folders, *stages]:
        folder.set_aside(workspace)
    for stage in stages:
        log.warning(
            "The later stage %s is set aside too, since it began from the old weights. "
            "Launch its ablation to train it again.",
            stage.path.name,
        )


def _later_stages(workspace: Workspace, ids: set[str]) -> list[Folder]:
    """Return the other runs that have begun from the weights of those `ids`, directly or down a chain."""
    earlier = {}
    for folder in all_runs(workspace) if ids else ():
        with suppress(BadInput, Damaged):
            if folder.start.exists() and folder.path.name not in ids:
                earlier[folder] = earlier_stage(folder.record())
    stages = list[Folder]()
    while found := [folder for folder, id in earlier.items() if id in ids]:
        stages += found
        ids = {folder.path.name for folder in found}
    return stages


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
