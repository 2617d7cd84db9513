"""Jobs grouped into SLURM arrays by what they ask for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import get_args

from ssl3d.core.workspace import Workspace
from ssl3d.grid.jobs.job import Job, Kind
from ssl3d.grid.jobs.submissions import Submission, jobs_folder
from ssl3d.grid.plan.plan import Plan
from ssl3d.grid.plan.remaining import usable_ranks
from ssl3d.grid.slurm import commands as slurm
from ssl3d.grid.slurm.cluster import Cluster
from ssl3d.grid.slurm.script import script_text
from ssl3d.runs.environment import code_version


def frozen_code(workspace: Workspace) -> Path:
    """Return the folder from which jobs import ssl3d, so that later edits do not reach them."""
    return jobs_folder(workspace) / "code" / code_version()


@dataclass(frozen=True)
class Array:
    resources: Cluster
    jobs: Sequence[Job]

    def submission(self, workspace: Workspace) -> Submission:
        keys, needs = [job.keys for job in self.jobs], [job.needs for job in self.jobs]
        return Submission.new(workspace, self.jobs[0].kind, keys, needs)

    def script(self, workspace: Workspace) -> str:
        return script_text(self.submission(workspace), self.resources, frozen_code(workspace))

    def split(self, size: int) -> list["Array"]:
        return [
            replace(self, jobs=self.jobs[start : start + size]) for start in range(0, len(self.jobs), size)
        ]


@dataclass(frozen=True)
class Site:
    """What SLURM says of itself. The default stands for a SLURM that is not there, in a dry run."""

    partitions: Sequence[slurm.Partition] = ()
    default_account: str | None = None
    largest_array: int = 1000

    @classmethod
    def ask(cls) -> "Site":
        return cls(slurm.partitions(), slurm.default_account(), slurm.largest_array())

    def fit(self, cluster: Cluster) -> Cluster:
        return cluster.fitted(self.partitions, self.default_account)

    def runs_without_gpu(self, workspace: Workspace, asked: Cluster) -> bool:
        """Tell whether such a job would start. Some sites refuse it, and a QOS can hold it for ever."""
        if not self.partitions:
            return True
        of_partitions = {partition.name: partition.rules.get("QoS") for partition in self.partitions}
        strict = slurm.qos_that_need_a_gpu()
        # Without one in the cluster file, any QOS that is no partition's may be the user's default.
        applying = {asked.qos} if asked.qos else strict - set(of_partitions.values())
        if strict & {*applying, *map(of_partitions.get, str(asked.partition).split(","))}:
            return False
        return slurm.accepts(Array(asked, [Job("generate", "trial")]).script(workspace))


def arrays_of(plan: Plan, jobs: Sequence[Job], cluster: Cluster, site: Site) -> list[Array]:
    """Return the arrays, each after those that its jobs need."""
    single = site.fit(cluster).with_ranks(1)
    for_encoder = cache(lambda name: site.fit(cluster.for_encoder(name)))

    @cache
    def for_generating() -> Cluster:
        """Return a request without a GPU if the site takes one, in the others' partition or else in any."""
        without = single.replace(gpus=0), site.fit(cluster.replace(gpus=0, nodes=1))
        return next(
            (asked for asked in without if single.gpus and site.runs_without_gpu(plan.workspace, asked)),
            single,
        )

    groups: dict[tuple[Kind, int, str], tuple[Cluster, list[Job]]] = {}
    for job in sorted(jobs, key=lambda job: (get_args(Kind).index(job.kind), job.depth)):
        asked = for_generating() if job.kind == "generate" else single
        if job.kind == "pretrain" and job.run:
            asked = for_encoder(job.run.settings["encoder"]["name"])
            asked = asked.with_ranks(usable_ranks(plan, job, asked.ranks))
        groups.setdefault((job.kind, job.depth, asked.model_dump_json()), (asked, []))[1].append(job)
    arrays = (Array(asked, members) for asked, members in groups.values())
    return [part for array in arrays for part in array.split(site.largest_array)]
