"""Jobs grouped into SLURM arrays by what they ask for, and the script of each."""

import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, get_args

from submitit.slurm import slurm as submitit_slurm

from ssl3d.core.errors import BadInput
from ssl3d.core.workspace import Workspace
from ssl3d.grid.jobs.job import Job, Kind
from ssl3d.grid.jobs.submissions import STARTS, Batch, jobs_folder
from ssl3d.grid.slurm.cluster import Cluster
from ssl3d.grid.slurm.commands import Partition
from ssl3d.runs.environment import code_version
from ssl3d.training import RunSettings

# With -P the current folder, which may be the checkout, does not come before the frozen code.
PYTHON = shlex.join([sys.executable, "-P"])


def frozen_code(workspace: Workspace) -> Path:
    """Where jobs import ssl3d from, so that later edits do not reach them."""
    return jobs_folder(workspace) / "code" / code_version()


@dataclass(frozen=True)
class Array:
    resources: Cluster
    jobs: Sequence[Job]

    def batch(self, workspace: Workspace) -> Batch:
        return Batch.named(workspace, self.jobs[0].kind, [job.keys for job in self.jobs])

    def split(self, size: int) -> list["Array"]:
        return [
            replace(self, jobs=self.jobs[start : start + size]) for start in range(0, len(self.jobs), size)
        ]

    def parameters(self, workspace: Workspace, batch: Batch) -> dict[str, Any]:
        """For submitit's `SlurmExecutor`, which quotes them."""
        asked = self.resources
        gpus = ":".join(filter(None, ["gpu", asked.gpu_type, str(asked.gpus)]))
        own_options = {
            # submitit makes a plain job of an array of one.
            "output": batch.log("%a" if len(self.jobs) > 1 else 0),
            "hold": True,
            "requeue": True,
            "kill-on-invalid-dep": "yes",
        }
        return {
            "job_name": batch.job_name,
            **{
                key: getattr(asked, key)
                for key in ("partition", "account", "qos", "constraint", "nodes", "time")
            },
            "ntasks_per_node": asked.ranks_per_node,
            "cpus_per_task": asked.cpus,
            "gres": gpus if asked.gpus else None,
            "mem": asked.memory and f"{round(1024 * asked.memory * asked.ranks_per_node)}M",
            "signal_delay_s": asked.warning_seconds,
            "array_parallelism": asked.parallel,
            "wckey": None,
            "stderr_to_stdout": True,
            "additional_parameters": {key: value or True for key, value in asked.options.items()}
            | own_options,
            # `all` sends every rank's output to the job's one log. srun does not always inherit the CPUs.
            "srun_args": ["--output=all", "--kill-on-bad-exit=1", f"--cpus-per-task={asked.cpus}"],
            "setup": [
                f"echo {shlex.quote(STARTS)}",
                f"export OMP_NUM_THREADS=${{OMP_NUM_THREADS:-{asked.cpus}}}",
                *asked.setup,
                f"export PYTHONPATH={shlex.quote(str(frozen_code(workspace)))}${{PYTHONPATH:+:$PYTHONPATH}}",
            ],
        }

    def script(self, workspace: Workspace) -> str:
        """What would be submitted. submitit offers no public way to see it."""
        batch = self.batch(workspace)
        command = f"{PYTHON} -u -m submitit.core._submit {shlex.quote(str(batch.path))}"
        count = len(self.jobs) if len(self.jobs) > 1 else None
        return submitit_slurm._make_sbatch_string(
            command, batch.path, map_count=count, **self.parameters(workspace, batch)
        )


def arrays_of(
    jobs: Sequence[Job], cluster: Cluster, partitions: Sequence[Partition], size: int
) -> list[Array]:
    """Arrays of at most `size` jobs, each after those that its jobs need."""
    single = cluster.fitted(partitions).with_ranks(1)
    for_encoder = cache(lambda name: cluster.for_encoder(name).fitted(partitions))
    groups: dict[tuple[Kind, str], tuple[Cluster, list[Job]]] = {}
    for job in sorted(jobs, key=lambda job: get_args(Kind).index(job.kind)):
        asked = single
        if job.kind == "pretrain" and job.run:
            asked = fitting_ranks(job, for_encoder(job.run.settings["encoder"]["name"]))
        groups.setdefault((job.kind, asked.model_dump_json()), (asked, []))[1].append(job)
    return [array for asked, members in groups.values() for array in Array(asked, members).split(size)]


def fitting_ranks(job: Job, asked: Cluster) -> Cluster:
    """Refuse ranks that cannot share the batch. A loss over the whole batch takes those that it can use."""
    assert job.run
    run = RunSettings.read(job.run.settings)
    if run.pretext.whole_batch and run.train.micro_batches < asked.ranks:
        asked = asked.with_ranks(run.train.micro_batches)
    try:
        run.train.check_ranks(asked.ranks, whole_batch=run.pretext.whole_batch)
    except BadInput as error:
        raise BadInput(f"{error} (In {job.name}.)") from None
    return asked
