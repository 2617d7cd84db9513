"""On a cluster a run's work is up to three jobs, since each asks for other resources."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

from ssl3d.grid.jobs.job import Job, dataset_key
from ssl3d.grid.plan.plan import Plan
from ssl3d.grid.plan.remaining import datasets_to_generate


def in_stages(plan: Plan, jobs: Sequence[Job], taken: Container[str]) -> list[Job]:
    """Return jobs that generate, pretrain or evaluate, each after those that it needs."""
    staged, generating = [], set()
    for job in (stage for whole in jobs for stage in _stages(whole)):
        datasets = datasets_to_generate(plan, job.records)
        staged += [
            Job("generate", x) for x in datasets if x not in generating and dataset_key(x) not in taken
        ]
        generating.update(datasets)
        staged.append(replace(job, needs=[*job.needs, *map(dataset_key, datasets)]))
    return staged


def _stages(job: Job) -> Iterator[Job]:
    records = job.records
    if job.kind == "pretrain":
        yield replace(job, records=records[:1])
        records = records[1:]
    if records:
        yield Job("evaluate", job.name, job.run, records, [run] if (run := records[0].run) else [])
