"""What `--rerun` starts afresh: what was selected, unless another study has it too."""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from ssl3d.core.errors import BadInput, Damaged
from ssl3d.core.workspace import Workspace
from ssl3d.data import describe
from ssl3d.evaluation import evaluate
from ssl3d.evaluation.records import is_current, task_of, trains
from ssl3d.evaluation.task import Describe
from ssl3d.features.store import forget_features
from ssl3d.grid.plan.listing import earlier_listing
from ssl3d.grid.plan.plan import Plan, is_control
from ssl3d.runs import Folder, Record
from ssl3d.runs.ablations import ListedRun, ablation_names, read_listing, studies_of
from ssl3d.runs.lineage import set_aside_with_later_stages
from ssl3d.training import RunSettings, join_ranks


class Reruns(NamedTuple):
    ids: set[str]
    """The runs and evaluations that start afresh."""
    spared: dict[str, list[str]]
    """For each that was selected and stays, the other studies that have it."""


def select_reruns(plan: Plan) -> Reruns:
    """Return what starts afresh. The plan gains the study's other evaluations of each run that does."""
    ablation, studies = plan.ablation, studies_of(plan.workspace)
    earlier = {run.id: run for run in earlier_listing(plan).runs}
    # A control that `--only` has left out is in the plan merely to stand beside its run.
    controls = {combination.network for combination in ablation.combinations if is_control(combination)}
    tasks = {values["task"] for combination in ablation.combinations for values in combination.evaluations}
    reruns = Reruns(set(), {})
    for run in plan.runs.values():
        if run.is_control and (run.axes["encoder"], str(run.axes["seed"])) not in controls:
            continue
        selected = [id for id in run.ids[1:] if plan.records[id].settings["task"] in tasks]
        for id in selected if ablation.selects_tasks else run.ids:
            if others := [name for name in studies.get(id, []) if name != ablation.name]:
                reruns.spared[id] = others
            else:
                reruns.ids.add(id)
        if run.id in reruns.ids and run.id in earlier:
            _plan_again(plan, earlier[run.id])
            reruns.ids.update(run.ids)
    return reruns


def _plan_again(plan: Plan, run: ListedRun) -> None:
    """Plan all that the study shows of a run, since its scores go with the old weights."""
    folder = Folder(plan.workspace.runs / run.id)
    for each in folder.evaluations():
        if _is_shown(each, run) and (
            record := _repeatable(
                plan.workspace, each, plan.records[run.id], plan.settings[run.id], plan.describe
            )
        ):
            plan.add_evaluation(record)


def _is_shown(evaluation: Folder, run: ListedRun) -> bool:
    id = evaluation.path.name
    return id in run.ids or (id not in run.forgotten and bool(evaluation.result()))


def _repeatable(
    workspace: Workspace,
    evaluation: Folder,
    run: Record,
    settings: RunSettings,
    describe: Describe = describe,
) -> Record | None:
    """Return an evaluation's record, if the present data and code can make it again."""
    with suppress(BadInput, Damaged):  # Its dataset, its plugin or its record is gone.
        record = evaluation.record()
        if record.settings.get("snapshot") not in [None, *settings.train.snapshot_steps]:
            return None
        trained_with, scored_with = run.identity.get("encoder", {}), record.identity.get("encoder", {})
        if is_current(record, task_of(record).source(workspace, describe)) and all(
            trained_with.get(key, x) == x for key, x in scored_with.items()
        ):
            return record
    return None


def repeat_scores(workspace: Workspace, run: Record, settings: RunSettings) -> None:
    """Repeat the evaluations that studies showed of a run before `pretrain --rerun`. All ranks call this."""
    for record in join_ranks(workspace).on_main(lambda: _scores_to_repeat(workspace, run, settings)):
        evaluate(workspace, record)


def _scores_to_repeat(workspace: Workspace, run: Record, settings: RunSettings) -> list[Record]:
    """Return the evaluations that studies showed of a run before it was set aside, and that it now lacks."""
    if not (replaced := list(workspace.root.glob(f"replaced/{run.id}-*"))):
        return []
    entries, records = [], {}
    for name in ablation_names(workspace):
        with suppress(Damaged):
            entries += [x for x in read_listing(workspace, name).runs if x.id == run.id]
    for each in (each for path in replaced for each in Folder(path).evaluations()):
        is_shown = each.result() and any(_is_shown(each, entry) for entry in entries)
        if is_shown and (record := _repeatable(workspace, each, run, settings)):
            records[record.id] = record
    return sorted((x for x in records.values() if not Folder.of(workspace, x).result()), key=trains)


def set_aside(plan: Plan, ids: Collection[str]) -> None:
    """Move those runs and evaluations to `replaced/`, and drop the features that their scores rest on."""
    folders = []
    for run in plan.runs.values():
        if chosen := [record for record in plan.records_of(run) if record.id in ids]:
            forget_features(plan.workspace, Folder(plan.workspace.runs / run.id).model)
        folders += [Folder.of(plan.workspace, record) for record in chosen]
    set_aside_with_later_stages(plan.workspace, folders)
