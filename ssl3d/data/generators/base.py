"""What a generator of shapes is."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from ssl3d.core.fields import FIELDS, GEOMETRY
from ssl3d.core.registry import Component
from ssl3d.data.info import Batch
from ssl3d.geometry import normalise

Drawn = Mapping[str, Tensor | Callable[[], Tensor]]
"""Shapes' fields. A costly one can be a function, which is called only where the field is wanted."""


@dataclass(frozen=True)
class RandomTensors:
    """Random tensors of the shape `(*shape, *more)`, which leave torch's global random state alone."""

    random: torch.Generator
    shape: tuple[int, ...]

    @property
    def device(self) -> torch.device:
        return self.random.device

    def each(self, *more: int) -> "RandomTensors":
        return RandomTensors(self.random, (*self.shape, *more))

    def uniform(self, low: float, high: float, *more: int) -> Tensor:
        return self._empty(more).uniform_(low, high, generator=self.random)

    def normal(self, *more: int) -> Tensor:
        return self._empty(more).normal_(generator=self.random)

    def integer(self, lowest: int, highest: int, *more: int) -> Tensor:
        return self._empty(more, torch.int64).random_(lowest, highest + 1, generator=self.random)

    def chance(self, probability: float, *more: int) -> Tensor:
        return self.uniform(0, 1, *more) < probability

    def sign(self, *more: int) -> Tensor:
        return 2 * self.integer(0, 1, *more) - 1

    def _empty(self, more: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty((*self.shape, *more), dtype=dtype, device=self.device)


class ShapeGenerator(Component):
    """A family of labelled shapes. Register a subclass in `GENERATORS`."""

    seed: int = 0
    """The seed from which all shapes are drawn."""
    points: int = Field(2048, ge=16, le=16384)
    """The number of points in a shape, from 16 to 16,384."""

    fields: ClassVar[frozenset[str]] = GEOMETRY | {"label"}
    """What its datasets store."""
    redrawn: ClassVar[frozenset[str]] = frozenset()
    """Fields that few runs want. They take no disk space, and are drawn again whenever they are read."""

    @property
    @abstractmethod
    def classes(self) -> list[str]: ...

    @property
    def class_parts(self) -> list[list[int]]:
        return []

    @abstractmethod
    def draw(self, rng: RandomTensors) -> Drawn:
        """One shape for each of the rng (B,): `points` (B, N, 3) of any size, and the other fields.

        Endless datasets call it between training steps, so it must not wait for the device.
        """

    def batch(self, count: int, random: torch.Generator, fields: Collection[str] | None = None) -> Batch:
        """Return shapes as datasets hold them, on the device of `random`: the stored fields, or these."""
        drawn = self.draw(RandomTensors(random, (count,)))
        wanted = self.fields if fields is None else {*fields, "points"}
        shapes = {key: rows() if callable(rows) else rows for key, rows in drawn.items() if key in wanted}
        shapes["points"], shapes["centre"], shapes["scale"] = normalise(shapes["points"].contiguous())
        return {
            key: rows.to(getattr(torch, FIELDS[key].dtype)).contiguous()
            for key, rows in shapes.items()
            if key in wanted
        }


def unit_normals(first: Tensor, second: Tensor) -> Tensor:
    """Return the directions (B, 3, N) of the cross products of two tangents (B, 3, N)."""
    (a, b, c), (d, e, f) = first.unbind(1), second.unbind(1)
    x, y, z = b * f - c * e, c * d - a * f, a * e - b * d
    return torch.stack([x, y, z], 1) / (x * x + y * y + z * z).sqrt().clamp_min(1e-20)[:, None]


def choose(choice: Tensor, *options: Tensor) -> Tensor:
    """Element by element, the option that `choice` numbers. All of them broadcast together."""
    chosen = options[0]
    for number, option in enumerate(options[1:], 1):
        chosen = torch.where(choice == number, option, chosen)
    return chosen


def rotation(axis: int, angle: Tensor) -> Tensor:
    """Matrices (..., 3, 3) that turn column vectors about a coordinate axis."""
    matrix = angle.new_zeros(*angle.shape, 3, 3)
    first, second = (axis + 1) % 3, (axis + 2) % 3
    matrix[..., axis, axis].fill_(1)
    matrix[..., first, first] = matrix[..., second, second] = angle.cos()
    matrix[..., second, first], matrix[..., first, second] = angle.sin(), -angle.sin()
    return matrix
