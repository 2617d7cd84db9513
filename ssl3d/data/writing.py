"""Storing a dataset. It is made out of sight, under a lock, and gets its name when it is whole."""

import logging
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from ssl3d.core.errors import BadInput, Damaged
from ssl3d.core.fields import FIELDS, GEOMETRY
from ssl3d.core.locks import locked
from ssl3d.core.settings import digest
from ssl3d.core.workspace import Workspace, checked_name
from ssl3d.data.generated import GeneratedSet
from ssl3d.data.info import DatasetInfo
from ssl3d.data.manifest import MANIFEST, Manifest
from ssl3d.data.shards import BLOCK_CLOUDS, SHARD_BLOCKS, Block, Shard, shard_file, write_shard

log = logging.getLogger(__name__)

Cloud = Mapping[str, Any]
"""One cloud's `name`, and its fields as NumPy arrays."""


def write_dataset(
    workspace: Workspace,
    name: str,
    splits: Mapping[str, Iterable[Cloud]],
    *,
    classes: Sequence[str] = (),
    class_parts: Sequence[Sequence[int]] = (),
    origin: Mapping[str, Any] | None = None,
    command: Sequence[str] = (),
    replace: bool = False,
) -> DatasetInfo:
    """Store clouds in the order given, holding one block in memory. Empty splits are left out.

    Writing the same content again changes nothing, or repairs a damaged copy. Other content is refused
    unless `replace`. `command` is what errors quote as the repair: the words after `ssl3d`, without
    `--name` and `--workspace`.
    """
    check_name(name)
    for split in splits:
        checked_name("a split", split)
    with claimed(workspace, name, "packed") as draft:
        existing = existing_manifest(workspace, name, replace)
        shutil.rmtree(draft)
        try:
            layout = _Layout(len(classes))
            shards = {split: _write_split(draft, split, layout.blocks(splits[split])) for split in splits}
            if not any(shards.values()):
                raise BadInput(f"There are no clouds to store as '{name}'. Check the source.")
            parts = [[int(part) for part in own] for own in class_parts]
            hashes = {shard.file: shard.sha256 for shard in chain(*shards.values())}
            manifest = Manifest(
                fingerprint=digest(hashes, list(classes), parts),
                points=layout.shapes["points"][0],
                fields=sorted(layout.shapes),
                classes=list(classes),
                class_parts=parts,
                origin=dict(origin or {}),
                command=list(command),
                shards={split: listed for split, listed in shards.items() if listed},
            )
            if existing and existing.fingerprint == manifest.fingerprint:
                if not existing.faults(workspace, name):
                    log.info("The dataset '%s' holds these clouds already.", name)
                    return existing.info(name)
            elif existing and not replace:
                raise name_taken(name)
            manifest.save(draft)
            publish(draft, workspace.datasets / name)
            return manifest.info(name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _write_split(folder: Path, split: str, blocks: Iterator[Block]) -> list[Shard]:
    return [
        write_shard(folder / shard_file(split, number), chain([first], islice(blocks, SHARD_BLOCKS - 1)))
        for number, first in enumerate(blocks)
    ]


class _Layout:
    """A check that every cloud of a dataset has the fields and the number of points of the first."""

    def __init__(self, classes: int) -> None:
        self.classes = classes
        self.shapes: dict[str, tuple[int, ...]] = {}

    def blocks(self, clouds: Iterable[Cloud]) -> Iterator[Block]:
        checked = map(self._checked, clouds)
        while rows := list(islice(checked, BLOCK_CLOUDS)):
            yield {field: np.stack([row[field] for row in rows]) for field in rows[0]}

    def _checked(self, cloud: Cloud) -> dict[str, np.ndarray]:
        name = str(cloud["name"])
        row = {key: np.array(cloud[key], field.dtype) for key, field in FIELDS.items() if key in cloud}
        shapes = {field: values.shape for field, values in row.items()}
        if not self.shapes:
            points = len(row["points"])
            self.shapes = {field: FIELDS[field].shape(points) for field in sorted(GEOMETRY | set(row))}
        if shapes != self.shapes:
            raise BadInput(f"The cloud '{name}' has the fields {shapes}, but all must have {self.shapes}.")
        for field, values in row.items():
            if not np.isfinite(values).all():
                what = "coordinates" if field in GEOMETRY else field
                raise BadInput(f"The cloud '{name}' has NaN or infinite {what}. Repair or remove it.")
        if "label" in row and not 0 <= row["label"] < self.classes:
            raise BadInput(
                f"The cloud '{name}' has the label {row['label']}, but there are {self.classes} classes. "
                "Check the list of class names."
            )
        return row | {"name": np.array(name)}


def check_name(name: str, generated: GeneratedSet | None = None) -> None:
    """Refuse a name that is unsafe, or that stands for a generated set other than `generated`."""
    checked_name("a dataset", name)
    if (meant := GeneratedSet.named(name)) and meant != generated:
        raise BadInput(
            f"The name '{name}' is kept for that many '{meant.generator.name}' shapes with the default "
            "settings. Choose another --name."
        )


def name_taken(name: str) -> BadInput:
    return BadInput(f"A different dataset is named '{name}'. Choose another --name, or add --replace.")


@contextmanager
def claimed(workspace: Workspace, name: str, draft: str) -> Iterator[Path]:
    """Lock the dataset `name`, and yield the folder `draft` as a killed writer may have left it."""
    drafts = workspace.datasets / ".drafts" / name
    with locked(drafts):
        for stale in drafts.glob("[!.]*/"):
            if stale.name != draft:
                shutil.rmtree(stale)
        (drafts / draft).mkdir(exist_ok=True)
        yield drafts / draft


def existing_manifest(workspace: Workspace, name: str, replace: bool) -> Manifest | None:
    """Return the manifest under `name`, or None if there is none, or a damaged one may be replaced."""
    folder = workspace.datasets / name
    if not folder.exists():
        return None
    for path in folder.iterdir():
        if path.name != MANIFEST and not re.fullmatch(r"\..*|.+-\d{6,}\.(tar|json)", path.name):
            raise BadInput(f"{path} is no part of a dataset. Move it away, or choose another --name.")
    try:
        return Manifest.load(workspace, name)
    except Damaged:
        if replace:
            return None
        raise


def publish(draft: Path, folder: Path) -> None:
    """Give a finished draft its name. What had that name is deleted only afterwards."""
    replaced = draft.with_name("replaced")
    replaced.mkdir()
    if folder.exists():
        folder.rename(replaced / folder.name)
    draft.rename(folder)
    shutil.rmtree(replaced)
