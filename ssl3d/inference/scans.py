"""Cutting a whole scan into cubes like those that a network was trained on."""

from collections.abc import Iterator

import numpy as np

from ssl3d.data.packing.cubes import FEWEST_POINTS, as_cloud, cut_into_cubes
from ssl3d.data.readers import Shape
from ssl3d.data.shapes.strays import find_strays

_LANDMARKS_A_CUBE = 2048


def scan_pieces(scan: Shape, edge: float | None) -> Iterator[tuple[Shape, np.ndarray | slice]]:
    """Yield each cube as `data pack --cube` cuts it, and the rows of `scan.points` that take its predictions.

    Every row comes once. Strays, slivers and a mesh's vertices go with the nearest cube. Without an `edge`,
    or without a cube that has enough points, the one piece is the whole scan.
    """
    from scipy.spatial import KDTree

    cubes = []
    if edge:
        cloud = as_cloud(scan, edge)
        kept = np.flatnonzero(~find_strays(cloud))
        cubes = [kept[rows] for _, rows in cut_into_cubes(cloud.points[kept], edge, FEWEST_POINTS)]
    if not cubes:
        yield scan, slice(None)
        return
    owners = np.full(len(scan.points), -1, np.int32)
    for number, rows in enumerate(cubes if cloud is scan else ()):
        owners[rows] = number
    landmarks = [rows[:: 1 + len(rows) // _LANDMARKS_A_CUBE] for rows in cubes]
    _, nearest = KDTree(cloud.points[np.concatenate(landmarks)]).query(scan.points[owners < 0])
    owners[owners < 0] = np.repeat(np.arange(len(cubes)), list(map(len, landmarks)))[nearest]
    answered = np.split(owners.argsort(kind="stable"), np.bincount(owners, minlength=len(cubes)).cumsum())
    for rows, own in zip(cubes, answered, strict=False):
        if len(own):
            yield cloud.select(rows), own
