"""What is known of a dataset without reading it."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ssl3d.core.errors import BadInput, unknown
from ssl3d.core.fields import GEOMETRY
from ssl3d.core.workspace import Workspace

Batch = dict[str, Tensor]
"""Clouds under the keys of `FIELDS`, with one row for each: `points` is (B, N, 3), and `scale` (B,)."""

_PROTOCOLS = {"ScanObjectNN": "scanobjectnn", "DensePoint": "densepoint"}


@dataclass(frozen=True)
class DatasetInfo:
    name: str
    fingerprint: str
    """A hash of the content if it is packed, and else of the generator's settings and the count."""
    points: int
    fields: frozenset[str]
    splits: dict[str, int]
    """The number of clouds in each split. An endless dataset has none."""
    classes: list[str]
    class_parts: list[list[int]]
    """For each class, its global part ids."""
    stored: bool
    """Whether all of it is on disk, and nothing must still be generated."""
    size: int
    """Its bytes on disk, which are an estimate until it is stored."""
    origin: Mapping[str, Any]
    datasets: list[str]
    """The stored datasets behind it: itself, a mixture's members, or none if it is endless."""

    @property
    def is_single(self) -> bool:
        """Whether it is one set of shards, and so neither endless nor mixed."""
        return self.datasets == [self.name]

    @property
    def up(self) -> str:
        """The up axis of the files that it was packed from, which further files probably share."""
        return self.origin.get("up", "y")

    @property
    def cut(self) -> dict[str, float]:
        """The edge of the cubes that its scans were cut into, as a model's head stores it, if they were."""
        return {"cube": self.origin["cube"]} if self.origin.get("cube") else {}

    @property
    def protocol(self) -> str:
        """The protocol of the published dataset that packing recognised, or `standard`."""
        return next((name for title, name in _PROTOCOLS.items() if self.comes_from(title)), "standard")

    def comes_from(self, *distributions: str) -> bool:
        """Tell whether it was packed from a published dataset whose title starts with one of these."""
        return str(self.origin.get("distribution")).startswith(distributions)

    def require(self, fields: Iterable[str] = (), split: str | None = None) -> None:
        """Refuse fields or a split that the dataset lacks."""
        if missing := sorted(set(fields) - self.fields):
            raise BadInput(
                f"The dataset '{self.name}' has no {' or '.join(missing)}. "
                "Choose one that has, such as composite-10k."
            )
        if split is not None and split not in self.splits:
            raise unknown(f"{self.name} split", split, self.splits)


DISTRIBUTIONS = {
    "shapenet55": {"label"},
    "modelnet40": {"label"},
    "modelnet10": {"label"},
    "modelnet40-fewshot": {"label"},
    "scanobjectnn-bg": {"label"},
    "scanobjectnn-only": {"label"},
    "scanobjectnn-hardest": {"label"},
    "shapenetpart": {"label", "parts"},
    "densepoint": {"label", "parts", "colors", "normals"},
    "scannet": {"colors"},
}
"""The usual names of published datasets, with the fields that they have beyond geometry."""


class NotPacked(BadInput):
    """A published dataset is not in the workspace yet. `command` packs it, and it will have `fields`."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        self.name = name
        self.fields = GEOMETRY | DISTRIBUTIONS[name]
        self.command = command_line(["data", "pack", "FOLDER"], workspace, name)
        super().__init__(f"The dataset '{name}' is not packed yet. Download it, then run: {self.command}")


def command_line(words: Iterable[str], workspace: Workspace, name: str) -> str:
    """Return a command that makes the dataset `name`, ready to paste into a shell."""
    return shlex.join(["ssl3d", *words, "--name", name, "--workspace", str(workspace.root)])
