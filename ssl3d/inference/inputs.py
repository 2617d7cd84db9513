"""The shapes that a user gives, and the device that works on them."""

import logging
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ssl3d.core.errors import BadInput
from ssl3d.core.fields import GEOMETRY
from ssl3d.core.workspace import Workspace
from ssl3d.data import Batch
from ssl3d.data.readers import Cloud, Shape, find_shapes, load_clouds, read_shape, sample_cloud
from ssl3d.data.readers.folders import plain_name
from ssl3d.data.readers.sampling import check_up
from ssl3d.data.readers.shape import cleaned, reading

Given = str | Path | np.ndarray | torch.Tensor | Iterable[Any]
"""Files and folders, or arrays (N, 3): one, or several."""
Place = Workspace | str | Path | None

log = logging.getLogger(__name__)
_CLOUDS_AT_ONCE = 64


def up_axis(given: str | None, packed: str) -> str:
    """Unless told otherwise, new files stand like those that a dataset was `packed` from."""
    if given is None and packed != "y":
        log.info("Taking %s as up, as in the packed files. --up changes that.", packed.upper())
    return given or packed


class Inputs:
    """A file is named by its path, and an array by its position."""

    def __init__(
        self, given: Given, up: str, skip_bad: bool = False, ignore: Iterable[Path | None] = ()
    ) -> None:
        check_up(up)
        self.up, self.skip_bad = up, skip_bad
        single = isinstance(given, str | os.PathLike) or getattr(given, "ndim", None) == 2
        items: list[Any] = [given] if single else list(given)  # type: ignore[arg-type]
        if not items:
            raise BadInput("There are no shapes to work on. Give files, folders or arrays.")
        self.files: dict[str, Path] = {}
        self.arrays: dict[str, Shape] = {}
        if all(isinstance(item, str | os.PathLike) for item in items):
            self.files = {plain_name(str(path)): path for path in find_shapes(items, filter(None, ignore))}
        else:
            self.arrays = {str(index): _from_array(item, index) for index, item in enumerate(items)}

    def __len__(self) -> int:
        return len(self.files or self.arrays)

    def shape(self, name: str) -> Shape:
        """All its points, in its own coordinates."""
        return self.arrays[name] if self.arrays else read_shape(self.files[name])

    def clouds(self, points: int) -> Iterator[tuple[str, Cloud]]:
        """Sampled, turned to Y up and normalised, as `data pack` does it."""
        if self.files:
            return load_clouds(self.files.values(), points, self.up, skip_bad=self.skip_bad)
        return ((name, sample_cloud(shape, points, self.up)) for name, shape in self.arrays.items())

    def batches(self, points: int) -> Iterator[tuple[list[str], Batch]]:
        clouds = self.clouds(points)
        while named := dict(islice(clouds, _CLOUDS_AT_ONCE)):
            yield list(named), as_batch(list(named.values()))


def as_batch(clouds: list[Cloud]) -> Batch:
    return {field: torch.from_numpy(np.stack([cloud[field] for cloud in clouds])) for field in GEOMETRY}


def _from_array(array: Any, index: int) -> Shape:
    with reading(f"Cloud {index}"):
        points = array.detach().cpu().double().numpy() if torch.is_tensor(array) else np.asarray(array)
        if points.ndim != 2 or points.shape[1] != 3:
            raise BadInput(f"it has the shape {points.shape}; give arrays (N, 3), or else only paths")
        return cleaned(Shape(points))
