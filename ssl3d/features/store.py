"""Features in the workspace's cache: one file with a float32 matrix, a JSON document and its length."""

import json
import zlib
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ssl3d.core.errors import BadInput, Damaged
from ssl3d.core.files import atomically
from ssl3d.core.locks import locked
from ssl3d.core.settings import digest
from ssl3d.core.workspace import Workspace
from ssl3d.models import open_model
from ssl3d.runs import Folder

FORMAT = 2
_LENGTH_BYTES = 8
_FOLDERS = 64
"""The files share this many folders, since a lock needs a folder, and one for each would be too many."""


@dataclass(frozen=True)
class FeatureStore:
    path: Path

    @classmethod
    def of(cls, workspace: Workspace, model: str, *identity: Any) -> "FeatureStore":
        """Return the store for the model with that fingerprint, and for what else the features depend on."""
        name = f"{model}-{digest(FORMAT, *identity)}"
        return cls(workspace.cache / "features" / str(zlib.crc32(name.encode()) % _FOLDERS) / f"{name}.f32")

    def lock(self) -> AbstractContextManager[Path]:
        """Return the lock for writing, under which jobs that need the same features extract them once."""
        return locked(self.path.parent)

    def read(self) -> tuple[np.ndarray, dict[str, Any]] | None:
        """Return the features and their details, or None if they are absent or damaged."""
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            features, details = self._mapped()
            if _checksum(features) == details["checksum"]:
                return features, details
        return None

    def write(self, blocks: Iterable[np.ndarray], details: Mapping[str, Any]) -> np.ndarray:
        """Store blocks (n, D) as they come, under the `lock`, and return them as one matrix."""
        rows = checksum = 0
        with atomically(self.path) as scratch, scratch.open("wb") as file:
            for block in filter(len, blocks):
                file.write(block.tobytes())
                rows, checksum = rows + len(block), _checksum(block, checksum)
            document = json.dumps({**details, "rows": rows, "checksum": checksum}).encode()
            file.write(document + len(document).to_bytes(_LENGTH_BYTES))
        return self._mapped()[0]

    def _mapped(self) -> tuple[np.ndarray, dict[str, Any]]:
        content = np.memmap(self.path, np.uint8, "r")
        start = -_LENGTH_BYTES - int.from_bytes(content[-_LENGTH_BYTES:].tobytes())
        details = json.loads(content[start:-_LENGTH_BYTES].tobytes())
        return content[:start].view(np.float32).reshape(details["rows"], -1), details


def forget_features(workspace: Workspace, model: Path) -> None:
    """Have the features of the model in that folder, and of a twin beside it, extracted afresh.

    A plugin may depend on more than its source, such as a file that it reads.
    """
    for folder in (model, Folder(model.parent).twin):
        with suppress(BadInput, Damaged, OSError):
            for path in (workspace.cache / "features").glob(f"*/{open_model(folder).fingerprint}-*.f32"):
                path.unlink(missing_ok=True)


def _checksum(features: np.ndarray, so_far: int = 0) -> int:
    """Return the CRC of the rows' wrapping sums. That runs at the speed of memory, as a search needs."""
    return zlib.crc32(features.view(np.uint32).sum(1, dtype=np.uint32).tobytes(), so_far)
