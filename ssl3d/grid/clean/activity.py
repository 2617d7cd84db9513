"""What is in use: by a job that is queued or running, or by any process that holds a lock."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ssl3d.core.errors import BadInput, Damaged
from ssl3d.core.notation import read_weighted_sum
from ssl3d.core.workspace import Workspace
from ssl3d.grid.jobs.job import dataset_key
from ssl3d.grid.watch.queue import Queue, SubmittedJob
from ssl3d.runs import Folder
from ssl3d.runs.lineage import start_of


class Activity:
    """The work that is under way in a workspace at one moment."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        patterns = "runs/[!.]*/", "runs/[!.]*/evaluations/[!.]*/", "evaluations/[!.]*/"
        self.folders = {path.name: Folder(path) for x in patterns for path in workspace.root.glob(x)}
        """Every run and evaluation, by its id."""
        self._shown: dict[str, set[str]] = {}

    def shown_in(self, study: str) -> set[str]:
        """Return the evaluations in a study's report, which shows more than the study asked for."""
        from ssl3d.report.study import read_study

        if study not in self._shown:
            self._shown[study] = {x.record.id for x in read_study(self.workspace, study).evaluated}
        return self._shown[study]

    @cached_property
    def unfinished(self) -> set[str]:
        return {id for id, folder in self.folders.items() if not folder.file("result").exists()}

    @cached_property
    def queue(self) -> Queue:
        return Queue(self.workspace)

    @cached_property
    def live(self) -> list[SubmittedJob]:
        """The jobs that have not ended. Where SLURM does not answer, any with work left may be queued."""
        unknown = [] if self.queue.ask_slurm else [x for x in self.queue.jobs if not x.submission.is_local]
        return self.queue.live + [job for job in unknown if self.unfinished.intersection(job.keys)]

    @cached_property
    def busy(self) -> set[str]:
        """The keys of the work that is queued or running, and of what it belongs to or starts from."""
        keys = {key for job in self.live for key in job.keys}
        keys |= {id for id, folder in self.folders.items() if folder.writer()}
        homes = (self.folders[key].path.parents[1] for key in keys if key in self.folders)
        keys |= {home.name for home in homes if home.parent == self.workspace.runs}
        return keys | {id for key in keys & self.folders.keys() for id in self._yet_to_be_copied_by(key)}

    def _yet_to_be_copied_by(self, key: str) -> set[str]:
        with suppress(Damaged):
            run = self.folders[key].record()
            if (init := run.settings.get("init")) and not start_of(self.workspace, run).exists():
                return {part.partition("@")[0] for part in Path(init["name"]).parts} & self.folders.keys()
        return set()

    def reader_of(self, dataset: Path) -> str | None:
        """Return the key of some busy work that reads or writes the dataset in that folder."""
        for key in sorted(self.busy):
            try:
                if any(self.workspace.dataset(x).resolve() == dataset.resolve() for x in self._read_by(key)):
                    return key
            except (Damaged, BadInput):  # Without its record, it may read any.
                return key
        return None

    def _read_by(self, key: str) -> Iterator[str]:
        if key.startswith(dataset_key("")):
            yield key.removeprefix(dataset_key(""))
        elif key in self.folders:
            record = self.folders[key].record()
            for group in (record.settings, record.settings.get("monitor", {}), record.identity):
                yield from read_weighted_sum(group["dataset"]) if group.get("dataset") else ()
