"""What of a plan is left to do."""

from collections.abc import Container, Iterable

from ssl3d.core.errors import BadInput
from ssl3d.evaluation import trains
from ssl3d.grid.jobs.job import Job, Kind
from ssl3d.grid.plan.plan import Plan
from ssl3d.runs import Folder, Record
from ssl3d.training.run_settings import CONTROL


def jobs_left(plan: Plan, taken: Container[str], *, afresh: Container[str]) -> list[Job]:
    """Return a job for each run with work that is neither `taken` nor done. `afresh` is not done."""

    def is_due(record: Record) -> bool:
        return record.id in afresh or not Folder.of(plan.workspace, record).result()

    jobs = []
    for run in plan.runs.values():
        if left := [record for record in plan.records_of(run) if record.id not in taken and is_due(record)]:
            # The run comes first, and then the quick evaluations.
            left.sort(key=lambda record: (bool(record.run), bool(record.run) and trains(record)))
            kind: Kind = "evaluate" if left[0].run or run.is_control else "pretrain"
            jobs.append(Job(kind, run.name, plan.records[run.id], left))
    return jobs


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
