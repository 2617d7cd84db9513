"""Rooms and survey tiles, cut into cubes on a grid."""

from collections.abc import Iterator

import numpy as np

from ssl3d.core.errors import BadInput
from ssl3d.data.shapes.sampling import MOST_POINTS, sample_surface, triangle_areas
from ssl3d.data.shapes.shape import Shape

FEWEST_POINTS = 64
"""A cube with fewer points is a sliver at a scan's edge."""
_MOST_SURFACE_POINTS = 10_000_000
_MOST_CUBES_ALONG = 2**20


def as_cloud(scan: Shape, edge: float) -> Shape:
    """Return a cloud as it is. Sample a mesh so densely that a wall across a cube gives a full cloud."""
    if scan.triangles is None:
        return scan
    count = np.clip(MOST_POINTS * triangle_areas(scan).sum() / edge**2, MOST_POINTS, _MOST_SURFACE_POINTS)
    return sample_surface(scan, int(count), np.random.default_rng(0))


def cut_into_cubes(points: np.ndarray, edge: float, least: int) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the place, such as "0_3_1", and the rows of each cube that holds at least `least` of `points`."""
    if not len(points):
        return
    keys = np.zeros(len(points), np.int64)
    for axis in points.T:
        if np.ptp(axis) >= edge * _MOST_CUBES_ALONG:
            raise BadInput(f"it is {np.ptp(axis):g} long, so cubes of {edge:g} are too small; change --cube")
        keys *= _MOST_CUBES_ALONG
        steps = axis - axis.min()
        np.add(keys, np.floor_divide(steps, edge, out=steps), out=keys, dtype=np.int64, casting="unsafe")
        del steps
    order = keys.argsort(kind="stable")
    keys.sort()
    ends = np.append(np.flatnonzero(keys[1:] != keys[:-1]) + 1, len(keys))
    sizes = np.diff(ends, prepend=0)
    for end, size in zip(ends[sizes >= least], sizes[sizes >= least], strict=True):
        place = np.unravel_index(keys[end - 1], (_MOST_CUBES_ALONG,) * 3)
        yield "_".join(map(str, place)), order[end - size : end]
