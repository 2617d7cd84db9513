"""The folder of one run or evaluation."""

import json
import shutil
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from ssl3d.core.errors import BadInput, Busy, Damaged, WorkFailed, unknown
from ssl3d.core.files import read_document, write_document
from ssl3d.core.heartbeat import Beat
from ssl3d.core.locks import LOCK, locked, writer_of
from ssl3d.core.workspace import Workspace
from ssl3d.runs.archive import ARCHIVE, read_file
from ssl3d.runs.metric_log import MetricLog
from ssl3d.runs.mlflow_ids import run_id_for

FORMAT = 1
_SHORTEST_ID = 6
_ID_PATTERNS = ("runs/*/", "runs/*/evaluations/*/", "evaluations/*/")
Document = Literal["record", "progress", "result", "failure"]
State = Literal["planned", "running", "stopped", "failed", "done"]


@dataclass(frozen=True)
class Record:
    """A planned run or evaluation, fully resolved. It is all that a job needs besides the workspace."""

    id: str
    name: str
    """`encoder/pretext/dataset/seed` for a run, `dataset/task[-variant]` for an evaluation."""
    settings: dict[str, Any]
    run: str | None = None
    """The id of the run that an evaluation belongs to."""
    identity: dict[str, Any] = field(default_factory=dict)
    """What a run's id hashes. Runs that differ only in its `seed` repeat one experiment.

    For an evaluation it has the `dataset` that is read, its `fingerprint`, the `revisions` of the task's
    code, and the version of the `encoder`'s code.
    """


@dataclass(frozen=True)
class Folder:
    """The files of a run or evaluation. Its documents are:

    record    the `Record`
    progress  while training: `step`, `steps`, the latest `metrics`, `collapsed`, `rung`, `fallbacks`
    result    once done: `metrics`, `environment`, and whatever else the work returned
    failure   after the last attempt failed: `cause`, in a line
    """

    path: Path

    @classmethod
    def of(cls, workspace: Workspace, record: Record) -> "Folder":
        if record.run:
            return cls(workspace.runs / record.run / "evaluations" / record.id)
        return cls(workspace.runs / record.id)

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def twin(self) -> Path:
        return self.path / "twin"

    def twin_at(self, step: int | None) -> Path:
        """Return the twin of that snapshot, or of the model if there is no `step`."""
        return self.path / "twins" / str(step) if step else self.twin

    @property
    def start(self) -> Path:
        """A copy of the model that the run began with, if it has an `init`."""
        return self.path / "init"

    @property
    def snapshots(self) -> Path:
        return self.path / "snapshots"

    def snapshot(self, step: int) -> Path:
        return self.snapshots / str(step)

    @property
    def held(self) -> Path:
        """The checkpoint at the start of the decay, from which other budgets continue."""
        return self.path / "held"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def pictures(self) -> Path:
        """Where its PNG files lie. 0.1.0 gave them a folder of their own."""
        return own if (own := self.path / "pictures").is_dir() else self.path

    @property
    def log(self) -> MetricLog:
        return MetricLog(self.path / "metrics.jsonl")

    def evaluations(self) -> list["Folder"]:
        return _folders_in(self.path / "evaluations")

    def file(self, document: Document) -> Path:
        return self.path / f"{document}.json"

    def write(self, document: Document, content: Mapping[str, Any]) -> None:
        write_document(self.file(document), content, version=FORMAT)

    def read(self, document: Document) -> dict[str, Any] | None:
        """Return the document, or None if it is not there."""
        remedy = "Repeat the command that made it: finished training is kept."
        try:
            return read_document(self.file(document), version=FORMAT, remedy=remedy, read=read_file)
        except FileNotFoundError:
            return None

    def declare(self, record: Record) -> None:
        self.write("record", asdict(record))

    def record(self) -> Record:
        try:
            return Record(**self.read("record"))  # type: ignore[arg-type]
        except TypeError:
            raise Damaged(f"{self.file('record')} is damaged. Repeat the command that made it.") from None

    def result(self) -> dict[str, Any] | None:
        """Return the result, if it is there and whole, and is not a score of other weights than the run's."""
        with suppress(Damaged):
            result = self.read("result")
            if result and "metrics" in result and not self._is_of_other_weights(result):
                return result
        return None

    def scores_other_weights(self) -> bool:
        """Tell whether this is a finished evaluation of weights that its run no longer has."""
        with suppress(Damaged):
            return self._is_of_other_weights(self.read("result") or {})
        return False

    def _is_of_other_weights(self, result: dict[str, Any]) -> bool:
        with suppress(OSError, ValueError, KeyError, TypeError):  # Scores outlast a model that was deleted.
            run = Folder(self.path.parents[1])
            model = run.snapshot(result["snapshot"]) if "snapshot" in result else run.model
            scored = {model: result["weights_sha256"]}
            # `score` and `robustness` also rest on the network of the evaluation that they come after.
            scored |= {Folder(self.path.parent / id).model: x for id, x in result.get("networks", {}).items()}
            return any(
                x != json.loads((path / "model.json").read_bytes())["sha256"] for path, x in scored.items()
            )
        return False

    def state(self) -> State:
        """Return the state that the files show. Only the launcher knows whether a job is queued."""
        if self.result():
            return "done"
        if self.writer():
            return "running"
        if self.cause():
            return "failed"
        return "stopped" if self.file("progress").exists() else "planned"

    def cause(self) -> str | None:
        """Return why the last attempt failed, or which of its files is damaged."""
        try:
            self.read("result")
            return (self.read("failure") or {}).get("cause")
        except Damaged as error:
            return str(error)

    def record_failure(self, error: Exception) -> None:
        """Store why this attempt failed, under the lock. Of several ranks, the first one's cause is kept."""
        kind = "" if isinstance(error, BadInput | WorkFailed) else f"{type(error).__name__}: "
        with suppress(OSError):  # A full disk must not hide the error itself.
            if not self.file("failure").exists():
                self.write("failure", {"cause": kind + str(error).strip().partition("\n")[0]})

    def forget_failure(self) -> None:
        self.file("failure").unlink(missing_ok=True)

    def locked(self) -> AbstractContextManager[Path]:
        """Lock the folder for writing, or raise `Busy`."""
        return locked(self.path, wait=False)

    def writer(self) -> Beat | None:
        return writer_of(self.path)

    def set_aside(self, workspace: Workspace) -> None:
        """Move the folder to `replaced/`, so that its work starts afresh and nothing is lost."""
        if self.path.exists():
            if busy := next((part for part in self.evaluations() if part.writer()), None):
                raise Busy(f"The evaluation {busy.path.name} is using {self.path}. Wait, or cancel it.")
            kept = workspace.root / "replaced" / f"{self.path.name}-{time.time_ns()}"
            kept.parent.mkdir(exist_ok=True)
            with self.locked():
                self.path.rename(kept)
            shutil.rmtree(kept / LOCK)


def _folders_in(parent: Path) -> list[Folder]:
    paths = sorted(parent.glob("[!.]*/"))
    return [Folder(path) for path in paths if (path / ARCHIVE).exists() or (path / "record.json").exists()]


def all_runs(workspace: Workspace) -> list[Folder]:
    return _folders_in(workspace.runs)


def short_id(workspace: Workspace, id: str) -> str:
    """Return the first six characters of an id, or as many more as tell it from the workspace's others."""
    paths = (path for pattern in _ID_PATTERNS for path in workspace.root.glob(pattern))
    short = id[:_SHORTEST_ID]
    for other in {path.name for path in paths} - {id}:
        while other.startswith(short) and short != id:
            short = id[: len(short) + 1]
    return short


def find_folder(workspace: Workspace, text: str) -> Folder:
    """Return the run, or else the evaluation, whose id starts with `text`. MLflow's Run IDs work too."""
    text = run_id_for(workspace, text)
    ids: list[str] = []
    for pattern in _ID_PATTERNS:
        paths = list(workspace.root.glob(pattern))
        matches = [path for path in paths if text and path.name.startswith(text)]
        if len(matches) == 1:
            return Folder(matches[0])
        if matches:
            names = ", ".join(sorted(path.name for path in matches)[:5])
            raise BadInput(f"'{text}' starts several ids ({names}). Give more of it.")
        ids += [path.name for path in paths]
    raise BadInput(
        f"{unknown('run or folder', text, ids)} `ssl3d status` lists the runs in {workspace.root}."
    )
