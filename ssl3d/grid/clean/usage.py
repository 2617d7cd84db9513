"""What takes the space of a workspace."""

import shlex
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ssl3d.core.workspace import Workspace
from ssl3d.grid.clean.activity import Activity
from ssl3d.grid.clean.parts import KINDS, Part, dataset_part, guarded, own_datasets, study_parts
from ssl3d.runs.ablations import ablation_names, read_listing, studies_of


class Size(NamedTuple):
    bytes: int = 0
    files: int = 0
    """Files and folders, which quotas count alike."""

    @classmethod
    def sum(cls, sizes: Iterable["Size"]) -> "Size":
        return cls(*map(sum, zip(*sizes, strict=True)))


class Sizes:
    """The sizes of files and folders. It follows no link, and looks at each folder once."""

    def __init__(self) -> None:
        self._known: dict[Path, Size] = {}

    def of(self, paths: Iterable[Path]) -> Size:
        return Size.sum(map(self._of, paths))

    def _of(self, path: Path) -> Size:
        if path in self._known:
            return self._known[path]
        with suppress(FileNotFoundError, PermissionError):  # Jobs are at work meanwhile.
            status = path.lstat()
            if not stat.S_ISDIR(status.st_mode):
                return Size(status.st_size, 1)
            inside = self.of(path.iterdir())
            return self._known.setdefault(path, Size.sum([Size(0, 1), inside]))
        return Size()


def usage(workspace: Workspace) -> dict[str, Any]:
    """Return the `total`, and `parts`: each one's size, how much of it can go, and the words for that."""
    now, sizes, rows = Activity(workspace), Sizes(), []

    def add(what: str, parts: Iterable[Part], *words: str) -> None:
        found = {part.path: part for part in map(guarded, parts)}
        whole = sizes.of(path for path in found if path.parents[1] not in found)
        free = sizes.of(path for path, part in found.items() if not part.stays)
        if whole.files:
            how = shlex.join(words) if free.files else next(iter(found.values())).stays
            rows.append({"what": what, **whole._asdict(), "removable_bytes": free.bytes, "how": how})

    studies = studies_of(workspace)
    for name in ablation_names(workspace):
        parts = study_parts(now, read_listing(workspace, name), studies)
        busy = (x._replace(stays="It is at work.") if x.path.name in now.busy else x for x in parts)
        add(f"study {name}", busy, "--ablation", name)
    homes = workspace.runs, workspace.root / "evaluations"
    alone = [x.path for id, x in now.folders.items() if id not in studies and x.path.parent in homes]
    add("runs in no study", (Part(x, "It is at work." * (x.name in now.busy)) for x in alone), "--run", "ID")
    for name in own_datasets(workspace):
        add(f"dataset {name}", [dataset_part(now, name)], "--dataset", name)
    for kind, parts_of in KINDS.items():
        add(kind, parts_of(now), kind)
    add("MLflow", [Part(workspace.root / "mlflow", "It holds your notes.")])
    rows.sort(key=lambda row: -row["bytes"])
    return {"parts": rows, "total": sizes.of([workspace.root])._asdict()}
