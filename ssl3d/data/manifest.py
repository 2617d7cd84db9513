"""A stored dataset's table of contents."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ssl3d.core.errors import Damaged
from ssl3d.core.workspace import Workspace
from ssl3d.data.generated import GeneratedSet
from ssl3d.data.info import DatasetInfo, command_line
from ssl3d.data.shards import Shard, read_sealed, write_sealed

MANIFEST = "manifest.json"
_SHARED = "It is a shared dataset: tell its owner, or take its folder out of SSL3D_DATASETS."


@dataclass(frozen=True)
class Manifest:
    """A dataset's description. It holds no name or path, so the folder can be renamed or moved."""

    fingerprint: str
    points: int
    fields: list[str]
    classes: list[str]
    class_parts: list[list[int]]
    origin: dict[str, Any]
    command: list[str]
    """The words after `ssl3d` that make the dataset again."""
    shards: dict[str, list[Shard]]

    @classmethod
    def load(cls, workspace: Workspace, name: str) -> "Manifest":
        if workspace.dataset(name).parent != workspace.datasets:
            remedy = _SHARED
        elif generated := GeneratedSet.named(name):
            remedy = f"Repair it with: {command_line([*generated.command, '--replace'], workspace, name)}"
        else:
            remedy = f"Pack or generate '{name}' again, with --replace."
        document = read_sealed(workspace.dataset(name) / MANIFEST, remedy)
        splits = document.pop("shards")
        return cls(**document, shards={split: [Shard(**each) for each in splits[split]] for split in splits})

    def save(self, folder: Path) -> None:
        write_sealed(folder / MANIFEST, asdict(self))

    @property
    def all_shards(self) -> list[Shard]:
        return [shard for shards in self.shards.values() for shard in shards]

    def info(self, name: str) -> DatasetInfo:
        return DatasetInfo(
            name=name,
            fingerprint=self.fingerprint,
            points=self.points,
            fields=frozenset(self.fields),
            splits={split: sum(shard.clouds for shard in shards) for split, shards in self.shards.items()},
            classes=self.classes,
            class_parts=self.class_parts,
            stored=True,
            size=sum(shard.size for shard in self.all_shards),
            origin=self.origin,
            datasets=[name],
        )

    def remedy(self, workspace: Workspace, name: str) -> str:
        """Return the sentence that tells how to repair a shard."""
        if workspace.dataset(name).parent != workspace.datasets:
            return _SHARED
        if not self.command:
            return f"Write '{name}' again from its source."
        return f"Repair it with: {command_line(self.command, workspace, name)}"

    def faults(self, workspace: Workspace, name: str) -> list[str]:
        """Read every byte, and say what is wrong with each damaged shard."""
        faults = []
        for shard in self.all_shards:
            try:
                shard.verify(workspace.dataset(name), remedy="")
            except Damaged as fault:
                faults.append(str(fault).strip())
        return faults
