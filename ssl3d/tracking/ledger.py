"""Which runs have changed since they were sent, told without opening their files or asking MLflow."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from mlflow.entities import Experiment, Run, ViewType

from ssl3d.core.errors import BadInput, Damaged
from ssl3d.core.files import read_document, write_document
from ssl3d.core.settings import digest
from ssl3d.runs import Folder
from ssl3d.runs.mlflow_ids import FORMAT, ledger_folder
from ssl3d.tracking import tags
from ssl3d.tracking.store import Store, id_of


class Sent(NamedTuple):
    mlflow_id: str | None = None
    """Its Run ID, or None until the run has begun."""
    stamp: str = ""
    """A hash of the files that MLflow shows, or empty if the run must be looked at again."""


class Ledger:
    """A file that lists an experiment's runs, because asking MLflow for thousands of them is slow."""

    def __init__(self, store: Store, experiment: Experiment, earlier: Sequence[Experiment]) -> None:
        """Open the experiment's ledger. `earlier` are other experiments that may hold this study's runs."""
        self.store, self.experiment = store, experiment
        name = digest(store.owner, experiment.experiment_id, experiment.creation_time)
        self.path = ledger_folder(store.workspace) / f"{name}.json"
        try:
            stored = read_document(self.path, version=FORMAT, remedy="")
        except (FileNotFoundError, Damaged):
            stored = {"complete": False}
        self.runs = {run_id: Sent(*sent) for run_id, sent in stored.get("runs", {}).items()}
        self.former: dict[str, str] = stored.get("former", {})
        """The run's id for each MLflow run that no longer shows it here."""
        self.leaving: set[str] = set(stored.get("leaving", []))
        """Those of them that have yet to hand on their notes and be deleted."""
        if not stored.get("complete", True):
            with self.changing():
                self._ask_mlflow({x.experiment_id for x in [experiment, *earlier]})

    def get(self, run_id: str) -> Sent:
        return self.runs.get(run_id, Sent())

    def dismiss(self, mlflow_id: str, run_id: str) -> None:
        self.former[mlflow_id] = run_id
        self.leaving.add(mlflow_id)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Mark the file as incomplete while MLflow changes, so that after a kill the next sync asks."""
        self._save(complete=False)
        try:
            yield
        except BaseException:
            self._save(complete=False)
            raise
        self._save(complete=True)

    def dismiss_duplicates(self) -> None:
        """Dismiss the empty runs that a server has made because its answer was lost and we asked again."""
        query = f"{self.store.own_runs} and attributes.status = 'RUNNING'"
        for run in self.store.search_runs([self.experiment.experiment_id], query):
            if run.info.run_id != self.get(id_of(run)).mlflow_id and tags.RETIRED not in run.data.tags:
                self.dismiss(run.info.run_id, id_of(run))

    def _ask_mlflow(self, experiment_ids: set[str]) -> None:
        copies = defaultdict(list)
        for run in self.store.search_runs(sorted(experiment_ids), self.store.own_runs, ViewType.ALL):
            if tags.RETIRED in run.data.tags:
                self.former[run.info.run_id] = id_of(run)
            elif run.info.run_id not in self.leaving:
                copies[id_of(run)].append(run)
        for run_id, runs in copies.items():
            *others, best = sorted(runs, key=self._merit)
            if best.info.run_id != self.get(run_id).mlflow_id:
                self.runs[run_id] = Sent(best.info.run_id)
            for other in others:
                if other.info.lifecycle_stage == "active":
                    self.dismiss(other.info.run_id, run_id)

    def _merit(self, run: Run) -> tuple[bool, bool, bool, int]:
        """Return the key by which the best is chosen of the copies of a run that a killed sync has left."""
        return (
            run.info.run_id == self.get(id_of(run)).mlflow_id,
            run.info.lifecycle_stage == "active",
            run.info.experiment_id == self.experiment.experiment_id,
            len(run.data.metrics),
        )

    def _save(self, *, complete: bool) -> None:
        document = {"runs": self.runs, "former": self.former, "leaving": sorted(self.leaving)}
        write_document(self.path, document | {"complete": complete}, version=FORMAT)


def stamp_of(run: Folder) -> str:
    """Return a hash that changes whenever the run or one of its evaluations does."""
    marks: list[object] = [_marks(run.path, "record.json", "result.json", "failure.json", "metrics.jsonl")]
    marks.append(_marks(run.path, "model/model.json"))
    if not run.file("result").exists():
        with suppress(OSError, BadInput):
            marks.append(run.state())  # A killed job changes no file.
    with suppress(OSError):
        for path in sorted(entry.path for entry in os.scandir(run.path / "evaluations")):
            marks.append(_marks(path, "result.json") or _marks(path, "failure.json", "metrics.jsonl"))
    return digest(marks)


def _marks(folder: Path | str, *names: str) -> list[tuple[str, int, int]]:
    marks = []
    for name in names:
        with suppress(OSError):
            status = os.stat(f"{folder}/{name}")  # noqa: PTH116 - Making a Path takes longer than the call.
            marks.append((name, status.st_size, status.st_mtime_ns))
    return marks
