"""The time that the geometry's searches take."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ssl3d.bench.timing import Row, seconds
from ssl3d.core.devices import usable_device
from ssl3d.data import GENERATORS
from ssl3d.geometry import farthest_points, nearest_neighbours

SAMPLINGS = [(1024, 64), (1024, 512), (8192, 1024)]
"""The numbers of points and of samples in each sampling that is timed."""
SEARCHES = [
    (1024, 64, 32, 3),
    (1024, 1024, 20, 3),
    (8192, 512, 32, 3),
    (8192, 8192, 20, 3),
    (1024, 1024, 20, 64),
    (1024, 1024, 20, 128),
]
"""The numbers of points, queries, neighbours and dimensions in each search that is timed."""


class Search(NamedTuple):
    name: str
    function: Callable[..., Tensor]
    arguments: tuple[Tensor, int] | tuple[Tensor, Tensor, int]


def time_kernels() -> list[Row]:
    """Return a row for each search, with its milliseconds."""
    return [time_search(search) for search in searches()]


def time_search(search: Search) -> Row:
    milliseconds = 1000 * seconds(partial(search.function, *search.arguments))
    return {"kernel": search.name, "clouds": len(search.arguments[0]), "ms": milliseconds}


def searches() -> Iterator[Search]:
    """Yield the searches that are timed, with their inputs on this machine's device."""
    device = usable_device()
    clouds = 128 if device.type == "cuda" else 8
    for count, k in SAMPLINGS:
        yield Search(f"farthest {k} of {count}", farthest_points, (_clouds(clouds, count, 3).to(device), k))
    for count, asked, k, width in SEARCHES:
        points = _clouds(clouds, count, width).to(device)
        name = f"nearest {k} of {count} for {asked}" + (f", {width} wide" if width > 3 else "")
        yield Search(name, nearest_neighbours, (points[:, :asked].contiguous(), points, k))


def _clouds(clouds: int, count: int, width: int) -> Tensor:
    """Return (clouds, count, width) points: on surfaces in three dimensions, and else random features."""
    random = torch.Generator().manual_seed(0)
    if width > 3:
        return torch.randn(clouds, count, width, generator=random)
    shapes = GENERATORS.resolve({"name": "composite", "points": count})
    return shapes.batch(clouds, random)["points"].float()
