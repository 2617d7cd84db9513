"""Exact nearest neighbours in any dimension, by vectorised brute force.

Sorting costs more than measuring, so few distances get sorted. A query's distances are dealt into
groups; the k-th smallest of the groups' minima bounds the k-th distance, and little more than k
distances lie within that bound.
"""

import numpy as np
from numba import njit
from numpy import ndarray
from torch import Tensor

from ssl3d.geometry.cpu.runtime import kernel, run, threads_for
from ssl3d.geometry.cpu.vectors import LANES, ROWS, fill_tile, rank

_SLAB = 8192
"""Points searched at a time, so that they and their distances stay in the cache."""


def nearest(queries: Tensor, points: Tensor, floor: float, index: Tensor, distances: Tensor) -> None:
    """Fill `index` and `distances` (B, Q, k) from contiguous `queries` (B, Q, D) and `points` (B, N, D)."""
    clouds, count, _ = queries.shape
    threads = threads_for(queries.numel() * points.shape[1] // 3)
    parts = 1 if clouds >= 2 * threads or threads == 1 else min(2 * threads, -(-count // ROWS))
    found = distances.numpy()
    inputs = queries.to(distances.dtype).numpy(), points.to(distances.dtype).numpy()
    outputs = index.numpy(), found.view(f"i{found.itemsize}")
    run(_search, clouds * parts, threads, parts, found.dtype.type(floor), *inputs, *outputs)


@kernel
def _search(
    first: int,
    stop: int,
    parts: int,
    floor: np.floating,
    queries: ndarray,
    points: ndarray,
    index: ndarray,
    ranks: ndarray,
) -> None:
    """A task is one of the `parts` of one cloud's queries."""
    _, count, width = points.shape
    k = index.shape[2]
    slab = min(count, _SLAB)
    tiles = np.zeros((-(-slab // LANES), width, LANES), points.dtype)
    block = np.zeros((ROWS, width), points.dtype)
    distances = np.zeros((ROWS, len(tiles) * LANES), points.dtype)
    minima = np.zeros(min(slab, 64 * (1 + max(2 * k, int((k * slab) ** 0.5)) // 80)), ranks.dtype)
    scratch = np.zeros((2, slab + 1), np.uint32)
    for task in range(first, stop):
        cloud, part = divmod(task, parts)
        begin, end = queries.shape[1] * part // parts, queries.shape[1] * (part + 1) // parts
        for offset in range(0, count, slab):
            size = min(slab, count - offset)
            for i in range(size):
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
                    _merge(distances[row, :size], rank(floor), offset, best, found, minima[:size], scratch)


@njit(inline="always")
def _merge(
    distances: ndarray,
    floor: int,
    offset: int,
    ranks: ndarray,
    index: ndarray,
    minima: ndarray,
    scratch: ndarray,
) -> None:
    """Merge the points from `offset` on, at `distances`, into a query's sorted `ranks` and `index`."""
    k, count, groups = len(index), len(distances), len(minima)
    for group in range(groups):
        minima[group] = rank(distances[group])
    for start in range(groups, count, groups):
        for group in range(min(groups, count - start)):
            minima[group] = min(minima[group], rank(distances[np.uint64(start + group)]))
    bound = ranks[k - 1] if offset else max(floor, _bound(minima, k))

    # Both lists are written without a branch, which the processor could not predict.
    near = candidates = 0
    for group in range(groups):
        scratch[0, np.uint64(near)] = group
        near += minima[group] <= bound
    for start in range(0, count, groups):
        for j in range(near):
            i = start + scratch[0, j]
            if i < count:
                scratch[1, np.uint64(candidates)] = i
                candidates += rank(distances[np.uint64(i)]) <= bound

    # Candidates come by index, so an insertion sort leaves ties to the lower one.
    filled = k if offset else 0
    for j in range(candidates):
        distance = max(floor, rank(distances[scratch[1, j]]))
        if filled < k or distance < ranks[k - 1]:
            filled = min(filled + 1, k)
            place = filled - 1
            while place > 0 and ranks[place - 1] > distance:
                ranks[place], index[place] = ranks[place - 1], index[place - 1]
                place -= 1
            ranks[place], index[place] = distance, offset + scratch[1, j]


@njit(inline="always")
def _bound(minima: ndarray, k: int) -> int:
    """A rank that `k` of the `minima`, or a few more, do not exceed: a bisection."""
    low = high = minima[0]
    for group in range(len(minima)):
        low, high = min(low, minima[group]), max(high, minima[group])
    if k == 1:
        return low
    while low < high:
        middle = minima.dtype.type(low + (high - low) // 2)
        within = np.int32(0)
        for group in range(len(minima)):
            within = np.int32(within + (minima[group] <= middle))
        if within < k:
            low = minima.dtype.type(middle + 1)
        elif within > k + 1:
            high = middle
        else:
            return middle
    return high
