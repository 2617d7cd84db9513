"""A cluster file: what jobs ask SLURM for."""

import logging
import os
import shlex
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from ssl3d.core.errors import BadInput, unknown
from ssl3d.core.heartbeat import STALL_SECONDS
from ssl3d.core.notation import merge, read_yaml
from ssl3d.core.settings import Settings
from ssl3d.encoders import ENCODERS
from ssl3d.grid.configs import find_config
from ssl3d.grid.slurm.commands import Partition, minutes_in

log = logging.getLogger(__name__)

# A line break would end the #SBATCH line, whatever the quotes.
Text = Annotated[str, Field(pattern=r"^[^\x00-\x1f\\]+$")]
Minutes = Annotated[PositiveInt, BeforeValidator(lambda time: minutes_in(str(time)))]
Lines = Annotated[list[str], BeforeValidator(lambda lines: [lines] if isinstance(lines, str) else lines)]
Command = Annotated[
    str, BeforeValidator(lambda words: shlex.join(words) if isinstance(words, list) else words)
]

# The shell's defaults that say on whose behalf a job runs. Those that shape a job are for other jobs.
_SHELL_DEFAULTS = ("partition", "account", "qos", "constraint", "options.reservation", "options.wckey")


class Cluster(Settings):
    partition: Text | None = None
    """The partition. By default it is one with GPUs that admits your account, the site's default first."""
    account: Text | None = None
    """The account, as for `sbatch`."""
    qos: Text | None = None
    """The quality of service, as for `sbatch`."""
    constraint: Text | None = None
    """The features that a node must have, as for `sbatch`."""
    nodes: PositiveInt = 1
    """The number of nodes of a pretraining job."""
    gpus: NonNegativeInt = 1
    """The GPUs on each node, with one rank for each. With 0, as on a cluster without any, a node has one."""
    gpu_type: Text | None = None
    """The type in `--gres=gpu:TYPE:N`."""
    cpus: PositiveInt = 4
    """The CPUs for each rank. The default is capped at a GPU's share of the node."""
    memory: PositiveFloat | None = 24
    """The gigabytes for each rank. `null` leaves it to the site, as the default does on smaller nodes."""
    time: Minutes = 240
    """The limit of one attempt, in minutes or SLURM's notation. The default is capped at the partition's."""
    warning: PositiveInt | None = None
    """The seconds before the limit at which a job saves and requeues itself.

    By default they are 180, and at most a quarter of `time`.
    """
    stall: PositiveInt = STALL_SECONDS
    """The least number of seconds without progress after which a job is ended and started again."""
    setup: Lines = Field(default_factory=list)
    """Commands of bash that run first in each job.

    One that fails ends the job, as does a set-up that takes ten times `stall`.
    """
    wrapper: Command | None = None
    """A command, in bash's words, that starts Python: in a container, for example."""
    python: Text | None = None
    """The interpreter for jobs. By default it is the launcher's own."""
    scratch: Text | None = None
    """A folder on each node, into which shards are copied. It may name variables, like $SLURM_TMPDIR."""
    options: dict[Annotated[str, Field(pattern=r"^[a-z][a-z-]*$")], Text | None] = Field(default_factory=dict)
    """Further options of `sbatch`, such as `{mail-type: FAIL, exclusive: null}`."""
    parallel: PositiveInt = 32
    """The most jobs of one array that run at once."""
    max_jobs: PositiveInt | None = None
    """The most jobs of this workspace in the queue."""
    encoders: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """For each encoder's name, other values for its pretraining jobs."""

    @classmethod
    def read(cls, name_or_file: str, suggested: Mapping[str, Any], overrides: Mapping[str, Any]) -> Self:
        """Read the file. It beats the shell's defaults and what the ablation has `suggested`."""
        shell = {key: os.environ.get(f"SBATCH_{key.rpartition('.')[2].upper()}") for key in _SHELL_DEFAULTS}
        defaults = {key: value for key, value in shell.items() if value}
        file = read_yaml(find_config("cluster", name_or_file))
        cluster = cls.parse(merge(defaults, suggested, file, overrides), "cluster")
        for encoder in cluster.encoders:
            if encoder not in ENCODERS:
                raise unknown("encoder in the cluster file,", encoder, ENCODERS)
            cluster.for_encoder(encoder)
        return cluster

    @model_validator(mode="after")
    def _check(self) -> Self:
        # SLURM may send the warning up to a minute early.
        if 60 * self.time < self.warning_seconds + 60:
            raise ValueError(
                f"A time limit of {self.time} min leaves no time before the warning, "
                f"{self.warning_seconds} s ahead of it. Raise cluster.time, or lower cluster.warning"
            )
        return self

    @property
    def warning_seconds(self) -> int:
        return self.warning or min(180, 15 * self.time)

    @property
    def ranks_per_node(self) -> int:
        return max(1, self.gpus)

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    def for_encoder(self, name: str) -> Self:
        own = self.model_dump(exclude_unset=True, exclude={"encoders"})
        return self.parse(merge(own, self.encoders.get(name, {})), f"cluster.encoders.{name}")

    def with_ranks(self, ranks: int) -> Self:
        """Return the request cut down to that many ranks, on as few nodes as can share them evenly."""
        per_node = max(count for count in range(1, self.ranks_per_node + 1) if ranks % count == 0)
        return self.replace(nodes=ranks // per_node, gpus=min(self.gpus, per_node))

    def check_against(self, partitions: Sequence[Partition]) -> None:
        """Refuse a request that SLURM would accept, and then keep waiting for ever."""
        names = (self.partition or "").split(",")
        offers = [partition for partition in partitions if partition.name in names]
        if not offers:
            raise unknown("partition", self.partition, {partition.name for partition in partitions})
        wishes = [
            ("gpus", self.gpus, max(offer.gpus for offer in offers), "GPUs on a node"),
            ("cpus", self.cpus * self.ranks_per_node, max(offer.cpus for offer in offers), "CPUs on a node"),
            # A QOS can lift the partition's limit.
            ("time", 0 if self.qos else self.time, max(offer.minutes for offer in offers), "minutes"),
        ]
        for key, asked, most, unit in wishes:
            if asked > most:
                raise BadInput(
                    f"A job asks for {asked} {unit}, and the partition {self.partition} offers {most:g}. "
                    f"Lower cluster.{key}, or choose another cluster.partition."
                )

    def fitted(self, partitions: Sequence[Partition], default_account: str | None = None) -> Self:
        """Fill in what the file leaves open: a partition with GPUs, and a request within its limits."""
        named = self.partition.split(",") if self.partition else None
        offers = [p for p in partitions if (p.name in named if named else p.listed)]
        if not offers:
            return self

        def merit(partition: Partition) -> tuple[float, ...]:
            admits = partition.admits(self.account or default_account, self.qos)
            gpus = min(partition.gpus, self.gpus)
            return admits is not False, gpus, bool(admits), partition.up, partition.default, partition.minutes

        best = max(offers, key=merit)
        if not best.gpus and "gpus" not in self.model_fields_set and any(offer.gpus for offer in offers):
            log.warning("No partition with GPUs admits this account, so jobs use the CPUs of %s.", best.name)
        fits = self.memory and best.gigabytes >= self.memory * max(best.gpus, self.ranks_per_node)
        choices = {
            "partition": best.name,
            "gpus": min(self.gpus, best.gpus),
            "cpus": max(1, min(self.cpus, best.cpus // max(best.gpus, self.ranks_per_node))),
            "memory": self.memory if fits else None,
            "time": int(min(self.time, best.minutes)),
        }
        return self.replace(
            **{key: value for key, value in choices.items() if key not in self.model_fields_set}
        )
