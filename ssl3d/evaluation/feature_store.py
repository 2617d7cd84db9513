"""Features in the workspace's cache: a bare float32 matrix, mapped into memory, and a document beside it."""

import zlib
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ssl3d.core.errors import BadInput, Damaged
from ssl3d.core.files import atomically, read_document, write_document
from ssl3d.core.locks import locked
from ssl3d.core.settings import digest
from ssl3d.core.workspace import Workspace
from ssl3d.models import open_model
from ssl3d.runs import Folder

FORMAT = 1


@dataclass(frozen=True)
class FeatureStore:
    path: Path

    @classmethod
    def of(cls, workspace: Workspace, model: str, *identity: Any) -> "FeatureStore":
        """Return the store for the model with that fingerprint, and for what else the features depend on."""
        return cls(workspace.cache / "features" / f"{model}-{digest(FORMAT, *identity)}")

    def lock(self) -> AbstractContextManager[Path]:
        """Held while writing, so that jobs which need the same features extract them once."""
        return locked(self.path)

    def read(self) -> tuple[np.ndarray, dict[str, Any]] | None:
        """Return the features and their details, or None if they are absent or damaged."""
        with suppress(FileNotFoundError, Damaged, ValueError, KeyError):
            details = read_document(self.path / "features.json", version=FORMAT, remedy="")
            features = np.memmap(self.path / "features.f32", np.float32, "r", shape=tuple(details["shape"]))
            if _checksum(features) == details["checksum"]:
                return features, details
        return None

    def write(self, blocks: Iterable[np.ndarray], details: Mapping[str, Any]) -> np.ndarray:
        """Store blocks (n, D) as they come, under the `lock`, and return them as one matrix."""
        rows = 0
        with atomically(self.path / "features.f32") as scratch, scratch.open("wb") as file:
            for block in blocks:
                file.write(block.tobytes())
                rows += len(block)
        features = np.memmap(self.path / "features.f32", np.float32, "r").reshape(rows, -1)
        summary = {"shape": features.shape, "checksum": _checksum(features)}
        write_document(self.path / "features.json", {**details, **summary}, version=FORMAT)
        return features


def forget_features(workspace: Workspace, model: Path) -> None:
    """Have the features of the model in that folder, and of a twin beside it, extracted afresh.

    A plugin may depend on more than its source, such as a file that it reads.
    """
    for folder in (model, Folder(model.parent).twin):
        with suppress(BadInput, Damaged, OSError):
            stores = (workspace.cache / "features").glob(f"{open_model(folder).fingerprint}-*/features.json")
            for document in stores:
                document.unlink(missing_ok=True)


def _checksum(features: np.ndarray) -> int:
    """Return the CRC of the rows' wrapping sums. That runs at the speed of memory, as a search needs."""
    return zlib.crc32(features.view(np.uint32).sum(1, dtype=np.uint32).tobytes())
