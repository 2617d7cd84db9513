"""The folder on the shared file system that holds datasets, runs and ablations."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from ssl3d.core.errors import BadInput


@dataclass(frozen=True)
class Workspace:
    """Nothing stored in a workspace depends on its own path, so it can be moved."""

    root: Path

    @classmethod
    def at(cls, root: "Workspace | str | Path | None" = None) -> "Workspace":
        """The workspace at `root`, else at `SSL3D_WORKSPACE`, else at `./workspace`."""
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
    def runs(self) -> Path:
        return self.root / "runs"

    @property
    def ablations(self) -> Path:
        return self.root / "ablations"

    @property
    def cache(self) -> Path:
        """What can be deleted at the cost of time alone: compiled networks, features."""
        return self.root / "cache"


def checked_name(kind: str, name: str) -> str:
    """`name`, if it is safe as the name of one folder inside the workspace."""
    if not re.fullmatch(r"\w[\w.-]{0,79}", name):
        raise BadInput(
            f"'{name}' cannot name {kind}. Use up to 80 letters, digits, '_', '-' and '.', "
            "starting with a letter or digit."
        )
    return name
