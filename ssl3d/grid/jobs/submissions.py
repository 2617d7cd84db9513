"""What launchers have started: a folder under `jobs/` for each SLURM array and each local launch."""

import shutil
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from ssl3d.core.errors import Damaged
from ssl3d.core.files import read_document, write_document
from ssl3d.core.heartbeat import stall_seconds
from ssl3d.core.plugins import freeze_plugins, use_frozen_plugins
from ssl3d.core.workspace import Workspace

FORMAT = 1
STARTS, ENDS = "== ssl3d job starts", "== ssl3d job ends"
"""The lines around each attempt in a job's log. An attempt without the second has died."""
FAILS = "== ssl3d job fails: "
"""The prefix of a log's line that gives the cause of a failure outside of any one run or evaluation."""
MOST_STALLS = 3
_STALLS_OF_HEALTH = 40
"""An attempt that lasts this many times the stall limit is forgiven the stalls before it."""


def jobs_folder(workspace: Workspace) -> Path:
    return workspace.root / "jobs"


@dataclass(frozen=True)
class Submission:
    """Jobs that were started together. A job is known by its index among them."""

    path: Path
    keys: Sequence[Sequence[str]] = ()
    """For each job, the ids of the runs and evaluations that it does."""
    needs: Sequence[Sequence[str]] = ()
    """For each job, the keys of the work that must end before it starts."""

    @classmethod
    def new(
        cls,
        workspace: Workspace,
        kind: str,
        keys: Sequence[Sequence[str]],
        needs: Sequence[Sequence[str]] = (),
    ) -> "Submission":
        name = f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}-{uuid.uuid4().hex[:8]}-{kind}"
        return cls(jobs_folder(workspace) / name, keys, needs)

    @classmethod
    def all(cls, workspace: Workspace) -> list["Submission"]:
        """Return the workspace's submissions, oldest first."""
        found = []
        for file in sorted(jobs_folder(workspace).glob("*/batch.json")):
            with suppress(Damaged, KeyError, FileNotFoundError):  # Its runs' locks still protect them.
                document = read_document(file, version=FORMAT, remedy="")
                found.append(cls(file.parent, document["keys"], document.get("needs", ())))
        return found

    def write(self) -> None:
        freeze_plugins(self.path / "plugins.json")
        write_document(self.path / "batch.json", {"keys": self.keys, "needs": self.needs}, version=FORMAT)

    def use_plugins(self) -> None:
        """Make this process import plugins as they were at submission."""
        use_frozen_plugins(self.path / "plugins.json")

    def remove(self) -> None:
        shutil.rmtree(self.path)

    @property
    def is_local(self) -> bool:
        return self.path.name.endswith("-local")

    @property
    def job_name(self) -> str:
        """Its name in SLURM's queue, which unlike a job's number is known before submitting."""
        *_, token, kind = self.path.name.split("-")
        return f"{kind}-ssl3d-{token}"

    @property
    def released(self) -> Path:
        """This file exists once all of it is submitted."""
        return self.path / "released"

    @property
    def launcher_beat(self) -> Path:
        return self.path / "launcher.beat"

    @property
    def states(self) -> Path:
        """In this document a local launcher lists the jobs that are `queued` and `running`."""
        return self.path / "states.json"

    def log(self, index: int | str) -> Path:
        return self.path / f"{index}.log"

    def cancelled(self, index: int) -> Path:
        """This file asks the local launcher to stop a job, or not to start it."""
        return self.path / f"{index}.cancelled"

    def unfinished(self, index: int) -> Path:
        """A job leaves this file when it has saved its progress at the time limit, and wants to go on."""
        return self.path / f"{index}.unfinished"

    def beats(self, index: int, attempt: int) -> Path:
        """Return the folder in which the ranks of one attempt at a job keep their beats."""
        return self.path / f"{index}.attempt{attempt:05}"

    def latest_beats(self, index: int) -> Path | None:
        return max(self.path.glob(f"{index}.attempt*"), default=None)

    def stalls(self, index: int) -> list[str]:
        """Return the cause of each stall that has ended an attempt at the job."""
        with suppress(FileNotFoundError):
            return (self.path / f"{index}.stalls").read_text().splitlines()
        return []

    def note_stall(self, index: int, cause: str, watched: float) -> bool:
        """Record a stall after `watched` seconds, and return whether the job deserves another attempt."""
        was_healthy = watched > _STALLS_OF_HEALTH * stall_seconds()
        with (self.path / f"{index}.stalls").open("w" if was_healthy else "a") as file:
            print(cause, file=file)
        again = len(self.stalls(index)) < MOST_STALLS
        verdict = f"{FAILS}It stalled {MOST_STALLS} times. {cause} Launch again, or raise cluster.stall."
        self.add_to_log(index, f"The job has stalled, and starts again. {cause}" if again else verdict)
        return again

    def add_to_log(self, index: int, line: str) -> None:
        with self.log(index).open("a") as file:
            print(line, file=file)
