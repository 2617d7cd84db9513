"""What `--rerun` starts afresh: what was selected, unless another study has it too."""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from ssl3d.core.errors import BadInput, Damaged
from ssl3d.evaluation.records import is_current, task_of
from ssl3d.features.store import forget_features
from ssl3d.grid.plan.listing import earlier_listing
from ssl3d.grid.plan.plan import Plan, is_control
from ssl3d.runs import Folder
from ssl3d.runs.ablations import ListedRun, studies_of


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
    reruns = Reruns(set(), {})
    for run in plan.runs.values():
        if run.is_control and (run.axes["encoder"], str(run.axes["seed"])) not in controls:
            continue
        for id in run.ids[1:] if ablation.selects_tasks else run.ids:
            if others := [name for name in studies.get(id, []) if name != ablation.name]:
                reruns.spared[id] = others
            else:
                reruns.ids.add(id)
        if run.id in reruns.ids and run.id in earlier:
            _plan_again(plan, earlier[run.id])
            reruns.ids.update(run.ids)
    return reruns


def _plan_again(plan: Plan, run: ListedRun) -> None:
    """Plan the evaluations that earlier launches asked for, since their scores go with the old weights."""
    for listed in run.evaluations:
        with suppress(BadInput, Damaged):  # Its dataset, its plugin or its folder is gone.
            record = Folder(plan.workspace.runs / run.id / "evaluations" / listed.id).record()
            if is_current(record, task_of(record).source(plan.workspace, plan.describe)):
                plan.add_evaluation(record)


def set_aside(plan: Plan, ids: Collection[str]) -> None:
    """Move those runs and evaluations to `replaced/`, and drop the features that their scores rest on."""
    for run in plan.runs.values():
        if chosen := [record for record in plan.records_of(run) if record.id in ids]:
            forget_features(plan.workspace, Folder(plan.workspace.runs / run.id).model)
        for record in chosen:
            Folder.of(plan.workspace, record).set_aside(plan.workspace)
