"""Which shapes a task sees. Subsets depend on the labels alone, so all runs are compared on the same ones."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from ssl3d.core.fields import FIELDS, PER_POINT
from ssl3d.core.settings import derive_seed
from ssl3d.data import Batch, Dataset
from ssl3d.features.preprocessing import Preprocessing
from ssl3d.geometry import ANGLES, Rotation, turned

_CLOUDS_AT_ONCE = 1024


def stratified(labels: np.ndarray, count: int, purpose: str) -> np.ndarray:
    """Return ascending indices of `count` shapes: one of each class first, and then in proportion.

    A smaller subset for the same `purpose` lies within a larger one.
    """
    shuffled = np.random.default_rng(derive_seed(purpose)).permutation(len(labels))
    by_class = shuffled[labels[shuffled].argsort(kind="stable")]
    _, starts, sizes = np.unique(labels[by_class], return_index=True, return_counts=True)
    rank = np.arange(len(labels)) - starts.repeat(sizes)
    turn = np.empty(len(labels))
    turn[by_class] = np.where(rank > 0, (rank + 0.5) / sizes.repeat(sizes), 0)
    return np.sort(shuffled[turn[shuffled].argsort(kind="stable")[:count]])


@dataclass(frozen=True)
class Shapes:
    """Shapes of a dataset, not read yet."""

    dataset: Dataset
    splits: tuple[str, ...]
    rows: np.ndarray
    """Ascending indices into the `splits`, which are laid end to end."""
    labels: np.ndarray
    rotate: Rotation = "none"
    """How the shapes are turned as they are read. A shape's turn is the same for every run and subset."""

    @classmethod
    def of(cls, dataset: Dataset, splits: Sequence[str]) -> "Shapes":
        shapes = cls.unlabelled(dataset, splits)
        if "label" not in dataset.info.fields:
            return shapes
        return replace(shapes, labels=np.concatenate([dataset.labels(split) for split in splits]))

    @classmethod
    def unlabelled(cls, dataset: Dataset, splits: Sequence[str]) -> "Shapes":
        """Return all shapes of the `splits`, as if they were of class 0."""
        rows = np.arange(sum(dataset.info.splits[split] for split in splits))
        return cls(dataset, tuple(splits), rows, np.zeros_like(rows))

    def __len__(self) -> int:
        return len(self.rows)

    def pick(self, index: np.ndarray) -> "Shapes":
        """Return the shapes under a mask, or at ascending indices."""
        return replace(self, rows=self.rows[index], labels=self.labels[index])

    def at_most(self, count: int | None) -> "Shapes":
        return self.pick(stratified(self.labels, count, "limit")) if count else self

    def fraction(self, share: float, purpose: str) -> "Shapes":
        """Return that share of each class, and at least one shape of it."""
        count = max(round(share * len(self)), len(np.unique(self.labels)))
        return self.pick(stratified(self.labels, count, purpose))

    def without(self, others: "Shapes") -> "Shapes":
        return self.pick(~np.isin(self.rows, others.rows))

    def blocks(self, fields: Collection[str], points: int) -> Iterator[Batch]:
        """Yield the shapes in order, each with its first `points` points, in bounded memory."""
        first = 0
        for split in self.splits:
            count = self.dataset.info.splits[split]
            rows = self.rows[(self.rows >= first) & (self.rows < first + count)] - first
            first += count
            random = np.random.default_rng(derive_seed("rotate", split))
            angles = torch.from_numpy(random.uniform(0, 2 * np.pi, (count, 1, ANGLES[self.rotate])))
            for start in range(0, len(rows), _CLOUDS_AT_ONCE):
                some = rows[start : start + _CLOUDS_AT_ONCE]
                block = self.dataset.read(split, fields, some)
                for field in block.keys() & PER_POINT:
                    block[field] = block[field][:, :points].contiguous()
                yield block if self.rotate == "none" else _turned(block, angles[some])

    def clouds(self, view: Preprocessing, device: torch.device) -> Iterator[torch.Tensor]:
        """Yield blocks of clouds (n, N, C) as a network takes them."""
        return (view.apply(block, device) for block in self.blocks(view.fields, view.needs))

    def read(self, fields: Collection[str], points: int) -> Batch:
        blocks = list(self.blocks(fields, points))
        return {field: torch.cat([block[field] for block in blocks]) for field in fields}


def _turned(block: Batch, angles: torch.Tensor) -> Batch:
    def turn(vectors: torch.Tensor) -> torch.Tensor:
        return turned(vectors.view(len(vectors), -1, 3), angles).view_as(vectors).to(vectors.dtype)

    return {
        x: turn(rows) if FIELDS[x].kind in ("position", "direction") else rows for x, rows in block.items()
    }
