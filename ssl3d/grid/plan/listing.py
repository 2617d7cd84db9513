"""Entering a plan into the workspace, where `status`, MLflow and the report find it."""

from contextlib import suppress

from ssl3d.core.errors import Damaged
from ssl3d.core.workspace import Workspace
from ssl3d.grid.plan.plan import Plan, PlannedRun, tell_controls_apart
from ssl3d.runs import Folder
from ssl3d.runs.ablations import (
    LeftOut,
    ListedEvaluation,
    ListedRun,
    Listing,
    ablation_names,
    read_listing,
    write_listing,
)
from ssl3d.runs.outcomes import AXES


def store(plan: Plan) -> None:
    """Give each run and evaluation its folder, and list them under the ablation's name."""
    for run in plan.runs.values():
        for record in run.records:
            folder = Folder.of(plan.workspace, record)
            try:
                folder.record()
            except Damaged:  # or missing
                folder.declare(record)

    earlier = _earlier_parts(plan)
    runs = _joined(_recalled(plan.workspace, earlier), list(plan.runs.values()))

    def left_out(before: list[LeftOut], now: dict[str, str]) -> list[LeftOut]:
        kept = [entry for entry in before if entry.name not in plan.considered]
        return kept + [LeftOut(name=name, reason=reason) for name, reason in now.items()]

    listing = Listing(
        name=earlier.name,
        runs=[_listed(run) for run in runs],
        waiting=left_out(earlier.waiting, plan.waiting),
        not_applicable=left_out(earlier.not_applicable, plan.not_applicable),
        recipe=plan.ablation.recipe,
    )
    write_listing(plan.workspace, listing)


def _earlier_parts(plan: Plan) -> Listing:
    """Return what earlier launches of parts of this grid listed, unless those had another recipe."""
    ablation = plan.ablation
    if ablation.is_part and ablation.name in ablation_names(plan.workspace):
        with suppress(Damaged):
            earlier = read_listing(plan.workspace, ablation.name)
            if earlier.recipe == ablation.recipe:
                return earlier
    return Listing(name=ablation.name)


def _recalled(workspace: Workspace, listing: Listing) -> list[PlannedRun]:
    runs = []
    for listed in listing.runs:
        with suppress(Damaged):  # its folder was deleted
            folder, wanted = Folder(workspace.runs / listed.id), {e.id for e in listed.evaluations}
            evaluations = {e.path.name: e.record() for e in folder.evaluations() if e.path.name in wanted}
            other_axes = {key: value for key, value in listed.axes.items() if key not in AXES}
            runs.append(PlannedRun(folder.record(), other_axes, evaluations, listed.control))
    return runs


def _joined(earlier: list[PlannedRun], now: list[PlannedRun]) -> list[PlannedRun]:
    """Join two lists of runs. Of two runs or evaluations with one name, the earlier is outdated."""
    ids, names = {run.record.id for run in now}, {run.name for run in now if not run.is_control}
    runs = {run.record.id: run for run in earlier if run.record.id in ids or run.name not in names}
    for run in now:
        before = runs.get(run.record.id, run)
        named = {e.name: e for e in [*before.evaluations.values(), *run.evaluations.values()]}
        evaluations = {evaluation.id: evaluation for evaluation in named.values()}
        runs[run.record.id] = PlannedRun(
            run.record, run.other_axes, evaluations, run.control or before.control
        )
    tell_controls_apart(runs.values())
    return list(runs.values())


def _listed(run: PlannedRun) -> ListedRun:
    settings = run.record.settings
    main_axes = {key: settings[key] for key in AXES}
    main_axes |= {key: settings[key]["name"] for key in ("encoder", "pretext")}
    return ListedRun(
        id=run.record.id,
        name=run.name,
        axes=main_axes | run.other_axes,
        evaluations=[ListedEvaluation(id=e.id, name=e.name) for e in run.evaluations.values()],
        control=run.control,
    )
