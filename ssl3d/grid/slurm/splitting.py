"""On a cluster a run's work is up to three jobs, since each asks for other resources."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

from ssl3d.grid.jobs.job import Job, dataset_key
from ssl3d.grid.plan.plan import Plan
from ssl3d.grid.plan.remaining import datasets_to_generate


def split_by_resources(plan: Plan, jobs: Sequence[Job], taken: Container[str]) -> list[Job]:
    """Return jobs that generate, pretrain or evaluate, each after those that it needs."""
    split, generating = [], set()
    for job in (part for whole in jobs for part in _split(whole)):
        datasets = datasets_to_generate(plan, job.records)
        split += [Job("generate", x) for x in datasets if x not in generating and dataset_key(x) not in taken]
        generating.update(datasets)
        split.append(replace(job, needs=[*job.needs, *map(dataset_key, datasets)]))
    return split


def _split(job: Job) -> Iterator[Job]:
    records = job.records
    if job.kind == "pretrain":
        yield replace(job, records=records[:1])
        records = records[1:]
    if records:
        yield Job("evaluate", job.name, job.run, records, [run] if (run := records[0].run) else [])
