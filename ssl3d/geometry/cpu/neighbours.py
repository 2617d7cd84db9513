"""Exact nearest neighbours: vectorised brute force in any dimension, and buckets for large 3D searches."""

import numpy as np
from numpy import ndarray
from torch import Tensor

from ssl3d.geometry.cpu.buckets import make_buckets, rank_boxes
from ssl3d.geometry.cpu.runtime import kernel, run, threads_for
from ssl3d.geometry.cpu.selection import make_scratch, merge
from ssl3d.geometry.cpu.vectors import LANES, ROWS, fill_tile, rank

_SLAB = 8192
"""The number of points that are searched at a time, so that they and their distances stay in the cache."""


def nearest(queries: Tensor, points: Tensor, floor: float, index: Tensor, distances: Tensor) -> None:
    """Fill `index` and `distances` (B, Q, k) from contiguous `queries` (B, Q, D) and `points` (B, N, D)."""
    clouds, count, width = queries.shape
    threads = threads_for(queries.numel() * points.shape[1] // 3)
    parts = 1 if clouds >= 2 * threads or threads == 1 else min(2 * threads, -(-count // ROWS))
    found = distances.numpy()
    inputs = queries.to(distances.dtype).numpy(), points.to(distances.dtype).numpy()
    outputs = index.numpy(), found.view(f"i{found.itemsize}")
    worth_buckets = width == 3 and points.shape[1] > 2048 and count >= 512 * parts
    search = _search_buckets if worth_buckets else _search_all
    run(search, clouds * parts, threads, parts, found.dtype.type(floor), *inputs, *outputs)


@kernel
def _search_all(
    first: int,
    stop: int,
    parts: int,
    floor: np.floating,
    queries: ndarray,
    points: ndarray,
    index: ndarray,
    ranks: ndarray,
) -> None:
    """Measure every point for each query. A task is one of the `parts` of one cloud's queries."""
    _, count, width = points.shape
    k = index.shape[2]
    slab = min(count, _SLAB)
    tiles = np.zeros((-(-slab // LANES), width, LANES), points.dtype)
    block = np.zeros((ROWS, width), points.dtype)
    distances = np.zeros((ROWS, len(tiles) * LANES), points.dtype)
    members = np.empty(slab, np.int64)
    minima, lists = make_scratch(slab, ranks)
    for task in range(first, stop):
        cloud, part = divmod(task, parts)
        begin, end = queries.shape[1] * part // parts, queries.shape[1] * (part + 1) // parts
        for offset in range(0, count, slab):
            size = min(slab, count - offset)
            for i in range(size):
                members[i] = offset + i
                for axis in range(width):
                    tiles[i // LANES, axis, i % LANES] = points[cloud, offset + i, axis]
            for top in range(begin, end, ROWS):
                rows = min(ROWS, end - top)
                for row in range(rows):
                    for axis in range(width):
                        block[row, axis] = queries[cloud, top + row, axis]
                for tile in range(-(-size // LANES)):
                    fill_tile(distances, block, tiles, tile)
                for row in range(rows):
                    best, found = ranks[cloud, top + row], index[cloud, top + row]
                    merge(
                        distances[row], members, size, rank(floor), best, found, min(offset, k), minima, lists
                    )


@kernel
def _search_buckets(
    first: int,
    stop: int,
    parts: int,
    floor: np.floating,
    queries: ndarray,
    points: ndarray,
    index: ndarray,
    ranks: ndarray,
) -> None:
    """Search as `_search_all` does, but measure only the buckets that could hold a query's neighbours."""
    k = index.shape[2]
    for task in range(first, stop):
        cloud, part = divmod(task, parts)
        members, coordinates, boxes = make_buckets(points[cloud])
        buckets, size = members.shape
        distances, reach = np.zeros(size, points.dtype), np.zeros(buckets, ranks.dtype)
        minima, lists = make_scratch(size, ranks)
        for query in range(queries.shape[1] * part // parts, queries.shape[1] * (part + 1) // parts):
            x, y, z = queries[cloud, query, 0], queries[cloud, query, 1], queries[cloud, query, 2]
            rank_boxes(boxes, x, y, z, reach)
            closest = reach[0]
            for bucket in range(buckets):
                closest = min(closest, reach[bucket])
            best, found, filled = ranks[cloud, query], index[cloud, query], 0
            for closest_first in (True, False):
                for bucket in range(buckets):
                    if (reach[bucket] == closest) != closest_first or (
                        filled == k and reach[bucket] > best[k - 1]
                    ):
                        continue
                    for i in range(size):
                        dx = coordinates[bucket, 0, i] - x
                        dy = coordinates[bucket, 1, i] - y
                        dz = coordinates[bucket, 2, i] - z
                        distances[i] = dx * dx + dy * dy + dz * dz
                    count = min(size, points.shape[1] - bucket * size)
                    filled = merge(
                        distances, members[bucket], count, rank(floor), best, found, filled, minima, lists
                    )
