"""What of a plan is left to do."""

from collections.abc import Container, Iterable
from functools import cache
from itertools import pairwise

from ssl3d.core.errors import BadInput
from ssl3d.evaluation import trains
from ssl3d.grid.jobs.job import Job
from ssl3d.grid.plan.plan import Plan
from ssl3d.runs import Folder, Record
from ssl3d.runs.lineage import earlier_stage, is_pretrained
from ssl3d.runs.naming import grouped
from ssl3d.training.milestones import trunk_of
from ssl3d.training.run_settings import CONTROL


def jobs_left(plan: Plan, taken: Container[str], *, afresh: Container[str]) -> list[Job]:
    """Return a job for each run with work that is neither `taken` nor done, or that starts `afresh`."""

    def is_due(record: Record) -> bool:
        return record.id in afresh or not Folder.of(plan.workspace, record).result()

    jobs, earlier = [], _earlier_runs(plan)

    @cache
    def depth(id: str) -> int:
        return max((1 + depth(other) for other in earlier[id]), default=0)

    for run in plan.runs.values():
        if left := [record for record in plan.records_of(run) if record.id not in taken and is_due(record)]:
            # The run comes first, and then the quick evaluations.
            left.sort(key=lambda record: (bool(record.run), bool(record.run) and trains(record)))
            if left[0].run or not is_pretrained(left[0]):
                jobs.append(Job("evaluate", run.name, plan.records[run.id], left))
            else:
                jobs.append(Job("pretrain", run.name, left[0], left, earlier[run.id], depth(run.id)))
    return sorted(jobs, key=lambda job: job.depth)


def _earlier_runs(plan: Plan) -> dict[str, list[str]]:
    """Return what each run continues: the stage before it, and the next shorter budget of a held rate."""
    earlier = {id: list(filter(None, [earlier_stage(plan.records[id])])) for id in plan.runs}
    starts = {id: start for id in plan.runs if (start := plan.settings[id].train.decay_start)}
    for budgets in grouped(
        sorted(starts, key=starts.__getitem__), lambda id: trunk_of(plan.records[id])
    ).values():
        for shorter, longer in pairwise(budgets):
            earlier[longer].append(shorter)
    return earlier


def datasets_to_generate(plan: Plan, records: Iterable[Record]) -> list[str]:
    """Return the names of the datasets that `records` read, and that are not stored yet."""
    # An evaluation may read another dataset than its settings name, such as the published few-shot folds.
    names = {x.identity.get("dataset", x.settings["dataset"]) for x in records} - {CONTROL}
    members = sorted({member for name in names for member in plan.dataset(name).datasets})
    return [name for name in members if not plan.dataset(name).stored]


def usable_ranks(plan: Plan, job: Job, offered: int) -> int:
    """Return how many ranks a pretraining job takes, or refuse a number that cannot share its batch.

    A loss over the whole batch takes a multiple of its number of micro-batches.
    """
    assert job.run
    run = plan.settings[job.run.id]
    spare = offered % run.train.micro_batches if run.pretext.whole_batch else 0
    ranks = offered - spare or offered
    try:
        run.train.check_ranks(ranks, whole_batch=run.pretext.whole_batch)
    except BadInput as error:
        raise BadInput(f"{error} (In {job.name}.)") from None
    return ranks
