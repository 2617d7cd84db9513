"""The shapes that a user gives: files, folders or arrays."""

import logging
import os
from collections.abc import Iterable, Iterator
from copy import copy
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ssl3d.core.errors import BadInput
from ssl3d.core.fields import FIELDS, GEOMETRY
from ssl3d.core.workspace import Workspace
from ssl3d.data import Batch
from ssl3d.data.readers import Cloud, Shape, find_shapes, load_clouds, read_shape, sample_cloud
from ssl3d.data.readers.checks import cleaned, reading
from ssl3d.data.readers.clouds import Findings
from ssl3d.data.readers.folders import plain_name
from ssl3d.data.shapes.sampling import check_up
from ssl3d.encoders import Channels
from ssl3d.features.preprocessing import Preprocessing

Given = str | Path | np.ndarray | torch.Tensor | Iterable[Any]
"""One or several files, folders or arrays (N, C). C is 3, unless the model has more `inputs`."""
Place = Workspace | str | Path | None

log = logging.getLogger(__name__)
_CLOUDS_AT_ONCE = 64


def up_axis(given: str | None, packed: str) -> str:
    """Return the up axis that the user has `given`, or else the one that the data was `packed` with."""
    if given is None and packed != "y":
        log.info("Taking %s as up, as in the packed files. --up changes that.", packed.upper())
    return given or packed


class Inputs:
    """A user's shapes, read as the `view` asks. A file is named by its path, and an array by its index."""

    def __init__(
        self,
        given: Given,
        view: Preprocessing,
        up: str,
        skip_bad: bool = False,
        ignore: Iterable[Path | None] = (),
        columns: str | None = None,
        as_is: int | None = None,
    ) -> None:
        """Find the shapes. A cloud of exactly `as_is` points will be neither shuffled nor rounded."""
        self.as_is = as_is
        check_up(up)
        self.view, self.up, self.skip_bad, self.columns = view, up, skip_bad, columns
        single = isinstance(given, str | os.PathLike) or getattr(given, "ndim", None) == 2
        items: list[Any] = [given] if single else list(given)  # type: ignore[arg-type]
        if not items:
            raise BadInput("There are no shapes to work on. Give files, folders or arrays.")
        self.files: dict[str, Path] = {}
        self.arrays: dict[str, Shape] = {}
        if all(isinstance(item, str | os.PathLike) for item in items):
            self.files = {plain_name(str(path)): path for path in find_shapes(items, filter(None, ignore))}
        else:
            self.arrays = {str(index): _from_array(item, index, view) for index, item in enumerate(items)}

    def __len__(self) -> int:
        return len(self.files or self.arrays)

    def only(self, names: Iterable[str]) -> "Inputs":
        """Return the same inputs with just these files."""
        some = copy(self)
        some.files = {name: self.files[name] for name in names}
        return some

    def shape(self, name: str) -> Shape:
        """Return a shape with all its points, in its own coordinates."""
        return self.arrays[name] if self.arrays else read_shape(self.files[name], self.columns)

    def clouds(self, points: int, note_strays: bool = True) -> Iterator[tuple[str, Cloud]]:
        """Yield each name and cloud: sampled, turned to Y up and normalised, as `data pack` does it."""
        if self.files:
            options: dict = {"columns": self.columns, "skip_bad": self.skip_bad, "as_is": self.as_is}
            clouds = load_clouds(self.files.values(), points, self.up, note_strays=note_strays, **options)
            return self._complete(clouds)
        return (
            (name, sample_cloud(shape, points, self.up, as_is=self.as_is))
            for name, shape in self.arrays.items()
        )

    def batches(self) -> Iterator[tuple[list[str], Batch]]:
        """Yield a few names at a time, with the batch that `view.apply` takes."""
        clouds = self.clouds(self.view.needs)
        while named := dict(islice(clouds, _CLOUDS_AT_ONCE)):
            yield list(named), self.as_batch(list(named.values()))

    def as_batch(self, clouds: list[Cloud]) -> Batch:
        fields = GEOMETRY | self.view.fields
        return {field: torch.from_numpy(np.stack([cloud[field] for cloud in clouds])) for field in fields}

    def _complete(self, clouds: Iterator[tuple[str, Cloud]]) -> Iterator[tuple[str, Cloud]]:
        """Treat a file that lacks one of the model's inputs like one that cannot be read."""
        channels, findings, any_usable = self.view.channels, Findings(), False
        for name, cloud in clouds:
            if absent := channels.lacking([*cloud, *self.view.withheld]):
                findings.unreadable.append(f"{name}: it has no {absent}, and the model has inputs={channels}")
                continue
            any_usable = True
            if self.skip_bad or not findings.unreadable:
                yield name, cloud
        findings.check(self.skip_bad, any_usable)
        for note in findings.notes():
            log.warning("%s", note)


def _from_array(array: Any, index: int, view: Preprocessing) -> Shape:
    """Return the shape in an array (N, C), whose columns are the model's per-point inputs, in their order."""
    columns = Channels(tuple(field for field in view.channels.per_point.fields if field in view.fields))
    with reading(f"Cloud {index}"):
        table = array.detach().cpu().double().numpy() if torch.is_tensor(array) else np.asarray(array)
        if table.ndim != 2 or table.shape[1] != columns.width:
            raise BadInput(
                f"it has the shape {table.shape}; "
                f"give arrays (N, {columns.width}) of {columns}, or else only paths"
            )
        fields = {name: FIELDS[name] for name in columns.fields}
        parts = np.split(table, np.cumsum([field.width for field in fields.values()])[:-1], axis=1)
        values: dict[str, Any] = {
            name: part.reshape(fields[name].shape(len(table)))
            for name, part in zip(fields, parts, strict=True)
        }
        return cleaned(Shape(**values))
