"""The folder on the shared file system that holds datasets, runs and ablations."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from ssl3d.core.errors import BadInput


@dataclass(frozen=True)
class Workspace:
    """The paths in a workspace. Nothing stored there depends on its own path, so it can be moved."""

    root: Path

    @classmethod
    def at(cls, root: "Workspace | str | Path | None" = None) -> "Workspace":
        """Return the workspace at `root`, else at `SSL3D_WORKSPACE`, else at `./workspace`."""
        if isinstance(root, Workspace):
            return root
        path = Path(root or os.environ.get("SSL3D_WORKSPACE") or "workspace").expanduser().resolve()
        if path.is_file():
            raise BadInput(f"The workspace {path} is a file. Give a folder with --workspace.")
        return cls(path)

    @property
    def datasets(self) -> Path:
        return self.root / "datasets"

    @property
    def dataset_path(self) -> list[Path]:
        """The folders in which datasets are looked up: the workspace's, then those in `SSL3D_DATASETS`."""
        shared = os.environ.get("SSL3D_DATASETS", "").split(os.pathsep)
        return [self.datasets, *(Path(folder).expanduser().resolve() for folder in shared if folder)]

    def dataset(self, name: str) -> Path:
        """Return the folder from which a dataset is read. A new one is written to `datasets` alone."""
        own, *shared = (parent / name for parent in self.dataset_path)
        packed = (folder for folder in shared if (folder / "manifest.json").exists())
        return own if not shared or own.is_dir() else next(packed, own)

    @property
    def runs(self) -> Path:
        return self.root / "runs"

    @property
    def ablations(self) -> Path:
        return self.root / "ablations"

    @property
    def cache(self) -> Path:
        """The folder for what can be made again, such as compiled networks and features."""
        return self.root / "cache"


def checked_name(kind: str, name: str) -> str:
    """Return `name`, if it is safe as the name of one folder inside the workspace."""
    if not re.fullmatch(r"\w[\w.-]{0,79}", name):
        raise BadInput(
            f"'{name}' cannot name {kind}. Use up to 80 letters, digits, '_', '-' and '.', "
            "starting with a letter or digit."
        )
    return name
