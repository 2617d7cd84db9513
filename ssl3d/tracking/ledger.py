"""Which runs have changed since they were sent, told without opening their files or asking MLflow."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mlflow.entities import Experiment

from ssl3d.core.errors import BadInput, Damaged
from ssl3d.core.files import read_document, write_document
from ssl3d.core.settings import digest
from ssl3d.runs import Folder
from ssl3d.tracking.mirror import ID, OWNER, STAMP
from ssl3d.tracking.store import FORMAT, Store

PAGE = 500


class Ledger:
    """For each run of an experiment: its id in MLflow, and the stamp that its files had.

    MLflow's tags hold the same, but reading thousands of them is slow. So a file keeps them between syncs.
    """

    def __init__(self, store: Store, experiment: Experiment) -> None:
        name = digest(store.owner, experiment.experiment_id, experiment.creation_time)
        self.path = store.folder / "sent" / f"{name}.json"
        self.runs: dict[str, tuple[str | None, str]] = {}
        try:
            self.runs = read_document(self.path, version=FORMAT, remedy="")["runs"]
        except (FileNotFoundError, Damaged, KeyError):
            self._ask(store, experiment)
            self._save()

    def _ask(self, store: Store, experiment: Experiment) -> None:
        ours, token = f"tags.`{OWNER}` = '{store.owner}'", None
        while True:
            page = store.client.search_runs(
                [experiment.experiment_id], ours, max_results=PAGE, page_token=token
            )
            for run in page:
                self.runs[run.data.tags.get(ID, run.info.run_id)] = (
                    run.info.run_id,
                    run.data.tags.get(STAMP, ""),
                )
            if not (token := page.token):
                return

    def get(self, run_id: str) -> tuple[str | None, str]:
        return self.runs.get(run_id, (None, ""))

    @contextmanager
    def changing(self) -> Iterator[None]:
        """The file is gone while MLflow changes, so a sync that is cut off leaves no stale one."""
        self.path.unlink(missing_ok=True)
        yield
        self._save()

    def _save(self) -> None:
        write_document(self.path, {"runs": self.runs}, version=FORMAT)


def stamp_of(run: Folder) -> str:
    """Changes whenever the run or one of its evaluations does."""
    marks: list[object] = [_marks(run.path, "record.json", "result.json", "failure.json", "metrics.jsonl")]
    if not run.file("result").exists():
        with suppress(OSError, BadInput):
            marks.append(run.state())  # a killed job changes no file
    with suppress(OSError):
        for path in sorted(entry.path for entry in os.scandir(run.path / "evaluations")):
            marks.append(_marks(path, "result.json") or _marks(path, "failure.json", "metrics.jsonl"))
    return digest(marks)


def _marks(folder: Path | str, *names: str) -> list[tuple[str, int, int]]:
    marks = []
    for name in names:
        with suppress(OSError):
            status = os.stat(f"{folder}/{name}")  # noqa: PTH116 - making a Path takes longer than the call
            marks.append((name, status.st_size, status.st_mtime_ns))
    return marks
