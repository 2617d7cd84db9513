"""Adding a plan to its study, where `status`, MLflow and the report find it. A study only grows."""

import logging
from contextlib import suppress

from ssl3d.core.errors import Damaged
from ssl3d.grid.plan.plan import Plan
from ssl3d.runs import Folder
from ssl3d.runs.ablations import (
    LeftOut,
    Listing,
    ablation_names,
    changing_listings,
    read_listing,
    read_spare_listing,
    write_listing,
)
from ssl3d.runs.naming import versions_of
from ssl3d.runs.versions import note_versions

log = logging.getLogger(__name__)


def store(plan: Plan) -> None:
    """Give each run and evaluation its folder, and add them to the study that has the ablation's name."""
    workspace = plan.workspace
    for record in plan.records.values():
        folder = Folder.of(workspace, record)
        try:
            # A record of version 0.1.0 does not say which data an unfinished evaluation is for.
            if not (folder.record().identity or folder.result()):
                folder.declare(record)
        except Damaged:  # or missing
            folder.declare(record)
    note_versions(workspace, (record for record in plan.records.values() if record.run))
    with changing_listings(workspace):
        write_listing(workspace, grown(plan))


def earlier_listing(plan: Plan) -> Listing:
    """Return the study as earlier launches have left it. It starts again if both copies are damaged."""
    if (name := plan.ablation.name) in ablation_names(plan.workspace):
        for read in (read_listing, read_spare_listing):
            with suppress(Damaged, FileNotFoundError):
                return read(plan.workspace, name)
        log.warning("The list of %s's runs is damaged. Repeat its other launches to have theirs back.", name)
    return Listing(name=name)


def grown(plan: Plan) -> Listing:
    """Return the study with the plan added, and give the plan's runs the names that they have in it."""
    study = earlier_listing(plan)
    runs = {run.id: run for run in study.runs}
    for planned in plan.runs.values():
        run = runs.setdefault(planned.id, planned.model_copy())
        run.evaluations = list({each.id: each for each in run.evaluations + planned.evaluations}.values())
        run.axes, run.control = run.axes | planned.axes, planned.control or run.control
        run.forgotten = [id for id in run.forgotten if id not in planned.ids]
        study.versions |= versions_of(plan.records[run.id])
    study.runs = list(runs.values())
    study.rename_runs(plan.workspace, plan.records)
    for planned in plan.runs.values():
        planned.name = runs[planned.id].name

    def left_out(before: list[LeftOut], now: dict[str, str]) -> list[LeftOut]:
        """Return what is left out. A whole launch replaces the list, and a partial one only its entries."""
        kept = [entry for entry in before if plan.ablation.is_part and entry.name not in plan.considered]
        return kept + [LeftOut(name=name, reason=reason) for name, reason in now.items()]

    study.waiting = left_out(study.waiting, plan.waiting)
    study.not_applicable = left_out(study.not_applicable, plan.not_applicable)
    return study
