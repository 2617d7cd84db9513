"""The indexes that `search` looks in. Each has `features`, and gives a row's `match` and `cloud`."""

import logging
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from ssl3d.core.devices import usable_device
from ssl3d.core.errors import BadInput
from ssl3d.core.workspace import Workspace
from ssl3d.data import Dataset
from ssl3d.data.readers import sample_cloud
from ssl3d.features.extraction import stored_features
from ssl3d.features.preprocessing import Preprocessing
from ssl3d.features.shapes import Shapes
from ssl3d.features.store import FeatureStore
from ssl3d.inference.embedding import embed_pooled
from ssl3d.inference.inputs import Inputs
from ssl3d.models import Model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Match:
    name: str
    similarity: float
    """The cosine between its features and the query's, which is 1 if they are the same."""
    label: str | None = None
    split: str | None = None


class SplitIndex:
    """A dataset's split, with its `features` (n, D) from the cache."""

    def __init__(self, workspace: Workspace, model: Model, view: Preprocessing, dataset: Dataset, split: str):
        self.dataset, self.split = dataset, split
        self.features = stored_features(
            workspace, model, Shapes.unlabelled(dataset, [split]), view, usable_device()
        )

    def match(self, row: int, similarity: float) -> Match:
        info = self.dataset.info
        label = info.classes[self._read("label", row)] if "label" in info.fields else None
        return Match(self.dataset.name(self.split, row), similarity, label, self.split)

    def cloud(self, row: int, points: int) -> np.ndarray:
        return self._read("points", row)[:points]

    def _read(self, field: str, row: int) -> np.ndarray:
        return self.dataset.read(self.split, [field], [row])[field][0].numpy()


class FolderIndex:
    """A folder's files, with their `features` (n, D). Only new and changed files are encoded."""

    def __init__(self, workspace: Workspace, model: Model, folder: Path, inputs: Inputs):
        store = FeatureStore.of(
            workspace,
            model.fingerprint,
            str(folder.resolve()),
            inputs.up,
            inputs.columns,
            asdict(inputs.view),
        )
        stamps = {name: _stamp(path, folder) for name, path in inputs.files.items()}
        self.inputs = inputs
        self.names, self.features = _unchanged(store, stamps)
        known = set(self.names)
        if not (fresh := [name for name in inputs.files if name not in known]):
            return
        log.info("Encoding %s files in %s", f"{len(fresh):,}", folder)
        try:
            added = embed_pooled(model, inputs.only(fresh))
        except BadInput as error:  # with `skip_bad`, only when none of them is usable
            if not (inputs.skip_bad and known):
                raise
            log.warning("%s", error)
            return
        self.names += added.names
        with store.lock():
            details = {"stamps": [stamps[name] for name in self.names]}
            self.features = store.write([self.features, added.features], details)

    def match(self, row: int, similarity: float) -> Match:
        return Match(self.names[row], similarity)

    def cloud(self, row: int, points: int) -> np.ndarray:
        return sample_cloud(self.inputs.shape(self.names[row]), points, self.inputs.up)["points"]


def _stamp(path: Path, folder: Path) -> str:
    status = path.stat()
    return f"{path.relative_to(folder)} {status.st_size} {status.st_mtime_ns}"


def _unchanged(store: FeatureStore, stamps: dict[str, str]) -> tuple[list[str], np.ndarray]:
    """Return the names and stored features (n, D) of the files that have not changed since."""
    features, details = store.read() or (np.empty((0, 0), np.float32), {"stamps": []})
    names = {stamp: name for name, stamp in stamps.items()}
    kept = {row: names[stamp] for row, stamp in enumerate(details["stamps"]) if stamp in names}
    return list(kept.values()), features if len(kept) == len(features) else features[list(kept)]
