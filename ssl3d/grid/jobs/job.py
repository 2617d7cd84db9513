"""A job: the work that one process, or one set of ranks, does from start to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ssl3d.runs import Folder, Record

Kind = Literal["generate", "pretrain", "evaluate"]


def dataset_key(name: str) -> str:
    return f"dataset:{name}"


def keys_in(folder: Folder) -> set[str]:
    """Return the ids of a run or evaluation, and of the evaluations inside it."""
    return {part.path.name for part in [folder, *folder.evaluations()]}


@dataclass(frozen=True)
class Job:
    kind: Kind
    """The kind of its first work. Building an untrained control counts as evaluating."""
    name: str
    """The name of its run, or of the dataset that it generates."""
    run: Record | None = None
    records: Sequence[Record] = ()
    """The run, its evaluations or both, in the order of work."""
    needs: Sequence[str] = ()
    """The keys of other jobs' work, which must end first."""
    depth: int = 0
    """The length of the chain of runs that its run continues."""

    @property
    def keys(self) -> list[str]:
        """The ids of its runs and evaluations, or its dataset's key. Later launches recognise the job by
        them.
        """
        return [record.id for record in self.records] or [dataset_key(self.name)]
