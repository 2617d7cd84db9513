"""What of a plan is left to do, cut into jobs: generate shards, pretrain, evaluate."""

from collections.abc import Container

from ssl3d.evaluation import trains
from ssl3d.grid.jobs.job import Job, dataset_key
from ssl3d.grid.plan.plan import Plan
from ssl3d.runs import Folder, Record
from ssl3d.training.run_settings import CONTROL


def jobs_left(plan: Plan, taken: Container[str], *, afresh: bool) -> list[Job]:
    """Jobs for all that is neither `taken` nor, unless `afresh`, done. Each comes after those that it needs.

    A run's evaluations share a job, with the quick ones first. That job also builds a control.
    """
    jobs: dict[str, Job] = {}

    def datasets_for(records: list[Record]) -> list[str]:
        names = {record.settings["dataset"] for record in records} - {CONTROL}
        members = sorted({member for name in names for member in plan.dataset(name).datasets})
        missing = [name for name in members if not plan.dataset(name).stored]
        for name in missing:
            if dataset_key(name) not in taken:
                jobs.setdefault(dataset_key(name), Job("generate", name))
        return [dataset_key(name) for name in missing]

    def is_due(record: Record) -> bool:
        return afresh or not Folder.of(plan.workspace, record).result()

    for id, run in plan.runs.items():
        left = [record for record in run.records if record.id not in taken and is_due(record)]
        if left and left[0].id == id and not run.is_control:
            records = [left.pop(0)]
            jobs[id] = Job("pretrain", run.name, run.record, records, datasets_for(records))
        if left:
            left.sort(key=lambda record: (bool(record.run), bool(record.run) and trains(record)))
            jobs[left[0].id] = Job("evaluate", run.name, run.record, left, [id, *datasets_for(left)])
    return list(jobs.values())
