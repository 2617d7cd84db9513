"""What the two launchers share: a plan, its entry into the workspace, and its runs' states."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from ssl3d.core.errors import BadInput
from ssl3d.grid.plan import listing
from ssl3d.grid.plan.plan import Plan
from ssl3d.grid.plan.reruns import Reruns, select_reruns, set_aside
from ssl3d.grid.slurm.cluster import Cluster
from ssl3d.grid.watch.queue import Queue
from ssl3d.grid.watch.status import UNDER_WAY, RunStatus, run_status
from ssl3d.runs import Folder, Record
from ssl3d.runs.outcomes import Outcome, read_outcome


class Launched(NamedTuple):
    jobs: int
    left: int = 0
    """The jobs that found no room in the queue, and are left for a later call."""


class Launcher(ABC):
    """A launcher starts the work of a plan that is neither done nor under way."""

    name: ClassVar[str]

    def __init__(self, plan: Plan, cluster: Cluster, rerun: bool) -> None:
        self.plan, self.workspace, self.cluster = plan, plan.workspace, cluster
        self.rerun, self.spared = select_reruns(plan) if rerun else Reruns(set(), {})
        listing.grown(plan)  # It gives the plan's runs the names that they have in the study.

    @abstractmethod
    def forecast(self) -> dict[str, Any]:
        """Return the number of `jobs` that `launch` would start, and their estimated cost."""

    @abstractmethod
    def launch(self, *, wait: bool) -> Launched: ...

    @abstractmethod
    def queue(self) -> Queue: ...

    def statuses(self) -> list[RunStatus]:
        """Return the plan's runs as `status` shows them."""
        queue, rows = self.queue(), []
        for run in self.plan.runs.values():
            own, *evaluations = map(self._outcome, self.plan.records_of(run))
            rows.append(run_status(run.name, own, evaluations, queue))
        return rows

    def enter_plan(self) -> None:
        """Set aside what starts afresh, and add the plan to its study.

        This is the first change to the workspace. Call it under the lock, when nothing is left to refuse.
        """
        if self.rerun:
            parts = (part for row in self.statuses() for part in [row, *row["evaluations"]])
            if any(part["id"] in self.rerun and part["state"] in UNDER_WAY for part in parts):
                raise BadInput("Some of these runs are queued or running. Use `ssl3d cancel` before --rerun.")
            if select_reruns(self.plan).ids != self.rerun:
                raise BadInput("Another launch has just changed which runs are shared. Launch again.")
            set_aside(self.plan, self.rerun)
            self.rerun = set()
        listing.store(self.plan)

    def _outcome(self, record: Record) -> Outcome:
        folder = Folder.of(self.workspace, record)
        return (folder.path.exists() and read_outcome(folder, [])) or Outcome(folder, record, "planned", {})
