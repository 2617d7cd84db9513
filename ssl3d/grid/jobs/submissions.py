"""What launchers have started: a folder under `jobs/` for each SLURM array and each local launch."""

import logging
import shutil
import uuid
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from ssl3d.core.errors import Damaged, WorkFailed
from ssl3d.core.files import read_document, write_document
from ssl3d.core.workspace import Workspace
from ssl3d.grid.slurm import commands as slurm
from ssl3d.runs import Folder

log = logging.getLogger(__name__)

FORMAT = 1
STARTS, ENDS = "== ssl3d job starts", "== ssl3d job ends"
"""Lines around each attempt in a job's log. An attempt without the second has died."""


def jobs_folder(workspace: Workspace) -> Path:
    return workspace.root / "jobs"


@dataclass(frozen=True)
class Batch:
    path: Path
    keys: Sequence[Sequence[str]]
    """Of each job's work."""

    @classmethod
    def named(cls, workspace: Workspace, kind: str, keys: Sequence[Sequence[str]]) -> "Batch":
        name = f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}-{uuid.uuid4().hex[:8]}-{kind}"
        return cls(jobs_folder(workspace) / name, keys)

    @classmethod
    def all(cls, workspace: Workspace) -> list["Batch"]:
        """Oldest first."""
        batches = []
        for file in sorted(jobs_folder(workspace).glob("*/batch.json")):
            with suppress(Damaged, KeyError, FileNotFoundError):  # its runs' locks still protect them
                batches.append(cls(file.parent, read_document(file, version=FORMAT, remedy="")["keys"]))
        return batches

    def write(self) -> None:
        write_document(self.path / "batch.json", {"keys": self.keys}, version=FORMAT)

    def remove(self) -> None:
        shutil.rmtree(self.path)

    @property
    def is_local(self) -> bool:
        return self.path.name.endswith("-local")

    @property
    def job_name(self) -> str:
        """In SLURM's queue. It is written down before submitting, which a job's number cannot be."""
        *_, token, kind = self.path.name.split("-")
        return f"{kind}-ssl3d-{token}"

    @property
    def released(self) -> Path:
        """Exists once all of it is submitted."""
        return self.path / "released"

    def log(self, index: int | str) -> Path:
        return self.path / f"{index}.log"

    def cancelled(self, index: int) -> Path:
        """Asks a local job to stop, or not to start."""
        return self.path / f"{index}.cancelled"

    def alive(self, index: int | None = None) -> AbstractContextManager[None]:
        """Held by the local launcher, or by the worker on one job, for as long as the process lives."""
        return self._owned(index).locked()

    def is_alive(self, index: int | None = None) -> bool:
        return self._owned(index).state() == "running"

    def claim(self, index: int) -> bool:
        """Whether this worker is the first to ask for the job."""
        try:
            self._owned(index).path.mkdir()
        except FileExistsError:
            return False
        return not self.cancelled(index).exists()

    def is_waiting(self, index: int) -> bool:
        return not (self._owned(index).path.exists() or self.cancelled(index).exists())

    def _owned(self, index: int | None) -> Folder:
        return Folder(self.path if index is None else self.path / str(index))


@dataclass(frozen=True)
class Ticket:
    """One job of a batch, and where it stands."""

    batch: Batch
    index: int
    state: Literal["queued", "running", "ended"]
    entry: slurm.Queued | None = None

    @property
    def log(self) -> Path:
        return self.batch.log(self.index)

    @property
    def keys(self) -> Sequence[str]:
        return self.batch.keys[self.index]


def tickets(workspace: Workspace, *, strict: bool = False, ask_slurm: bool = True) -> list[Ticket]:
    """Of all jobs, oldest first. Unless `strict`, a silent SLURM counts as an empty queue."""
    batches, entries = Batch.all(workspace), {}
    if names := [batch.job_name for batch in batches if ask_slurm and not batch.is_local]:
        try:
            entries = {(entry.name, entry.place): entry for entry in slurm.queue(names)}
        except WorkFailed as error:
            if strict:
                raise
            log.warning("Going by the files alone. %s", error)
    found = []
    for batch in batches:
        name, launching = batch.job_name, batch.is_local and batch.is_alive()
        for index in range(len(batch.keys)):
            entry = entries.get((name, index))
            if entry:
                running = entry.state == "RUNNING"
                found.append(Ticket(batch, index, "running" if running else "queued", entry))
            elif launching and batch.is_waiting(index):
                found.append(Ticket(batch, index, "queued"))
            else:
                found.append(
                    Ticket(batch, index, "running" if launching and batch.is_alive(index) else "ended")
                )
    return found


def live_tickets(workspace: Workspace) -> list[Ticket]:
    """Of the jobs that are queued or running. It fails rather than guess."""
    return [ticket for ticket in tickets(workspace, strict=True) if ticket.state != "ended"]


def latest_by_key(known: Sequence[Ticket]) -> dict[str, Ticket]:
    """For each piece of work: the job that has it now, or else the last that had."""
    ordered = sorted(known, key=lambda ticket: ticket.state != "ended")
    return {key: ticket for ticket in ordered for key in ticket.keys}
