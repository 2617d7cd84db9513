"""Which data and code a score is from, and whether those are still the present ones."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ssl3d.core.errors import Damaged
from ssl3d.core.files import read_document, write_document
from ssl3d.core.locks import locked
from ssl3d.core.settings import digest
from ssl3d.core.workspace import Workspace
from ssl3d.runs.folder import Record

FORMAT = 1


class Version(NamedTuple):
    """What tells apart two evaluations with one name."""

    fingerprint: str
    """The fingerprint of the data. It is empty if that is not known."""
    revisions: tuple[str, ...]
    """The changes to the task's code that alter the result."""

    @classmethod
    def of(cls, record: Record, result: dict[str, Any]) -> "Version":
        told = result | record.identity  # In version 0.1.0 only the result told it.
        return cls(str(told.get("fingerprint") or ""), tuple(told.get("revisions", ())))

    @property
    def data(self) -> str:
        return f"data {self.fingerprint[:6]}"

    @property
    def code(self) -> str:
        return f"code {digest(self.revisions)[:6]}"


def outdated_part(workspace: Workspace, record: Record, version: Version) -> str | None:
    """Return the `data` or the `code` of an evaluation's version, if another has taken its place."""
    if not version.fingerprint:
        return None
    asked = str(record.settings.get("dataset"))
    # Version 0.1.0 did not record whether few-shot learning read the published folds.
    names = [record.identity["dataset"]] if "dataset" in record.identity else [asked, f"{asked}-fewshot"]
    stored = {stored_fingerprint(workspace, name) for name in names}
    if version.fingerprint not in stored and any(stored):
        return version.data
    present = _document(_file(workspace)).get(_key(record, version), version.revisions)
    return version.code if tuple(present) != version.revisions else None


def stored_fingerprint(workspace: Workspace, dataset: str) -> str | None:
    """Return the version of the data under that name. A mixture and an endless set store none."""
    with suppress(OSError):  # A mixture may have too long a name for a file.
        return _document(workspace.dataset(dataset) / "manifest.json").get("fingerprint")
    return None


def note_versions(workspace: Workspace, evaluations: Iterable[Record]) -> None:
    """Record that these evaluations were planned with the present code.

    `status`, MLflow and the report import neither torch nor plugins, so they cannot ask the code itself.
    """
    path, versions = _file(workspace), ((record, Version.of(record, {})) for record in evaluations)
    present = {_key(record, version): list(version.revisions) for record, version in versions}
    if any(_document(path).get(key, []) != revisions for key, revisions in present.items()):
        with locked(path.parent):
            write_document(path, _document(path) | present, version=FORMAT)


def versions_stamp(workspace: Workspace) -> str:
    """Return a hash that changes whenever `outdated_part` may answer otherwise."""
    manifests = sorted(path for folder in workspace.dataset_path for path in folder.glob("*/manifest.json"))
    fingerprints = [(path.parent.name, _document(path).get("fingerprint")) for path in manifests]
    return digest(fingerprints, _document(_file(workspace)))


def _file(workspace: Workspace) -> Path:
    return workspace.root / "versions" / "current.json"


def _key(record: Record, version: Version) -> str:
    return f"{record.name} {version.fingerprint}"


def _document(path: Path) -> dict[str, Any]:
    """Return a document, or nothing if it cannot be read. A study asks for the same few many times."""
    with suppress(OSError, Damaged):
        status = path.stat()
        return _read(path, status.st_ino, status.st_ctime_ns, status.st_size)
    return {}


@lru_cache(64)
def _read(path: Path, *_: int) -> dict[str, Any]:
    return read_document(path, version=sys.maxsize, remedy="")
