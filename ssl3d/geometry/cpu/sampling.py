"""Farthest point sampling over buckets of nearby points, which skips those that a new sample cannot reach.

The idea is QuickFPS's (Han et al., 2023), with a Z-order curve in place of its tree. The result is
that of the plain algorithm, bit for bit.
"""

import numpy as np
from numba import njit
from numpy import ndarray
from torch import Tensor

from ssl3d.geometry.cpu.runtime import kernel, run, threads_for
from ssl3d.geometry.cpu.vectors import rank

_CHOSEN = -1
"""Below every rank, so that no point is taken twice, even among duplicates."""


def farthest(points: Tensor, chosen: Tensor) -> None:
    """Fill `chosen` (B, k) from contiguous `points` (B, N, 3)."""
    clouds, count, _ = points.shape
    threads = threads_for(count * chosen.numel())
    unreached = np.iinfo(f"i{points.element_size()}")
    run(_sample, clouds, threads, points.numpy(), chosen.numpy(), unreached.dtype.type(unreached.max))


@kernel
def _sample(first: int, stop: int, points: ndarray, chosen: ndarray, unreached: np.integer) -> None:
    count = points.shape[1]
    size = 128 * (1 + int(count**0.5) // 64)
    buckets = -(-count // size)
    members = np.empty((buckets, size), np.int64)
    coordinates = np.empty((buckets, 3, size), points.dtype)
    boxes = np.empty((2, 3, buckets), points.dtype)
    nearest = np.full((buckets, size), unreached)
    peaks = np.full(buckets, unreached)
    reach = np.full(buckets, unreached)
    for cloud in range(first, stop):
        _fill_buckets(points[cloud], members, coordinates, boxes)
        for bucket in range(buckets):
            peaks[bucket] = unreached
            for i in range(size):
                nearest[bucket, i] = unreached if bucket * size + i < count else _CHOSEN
        for step in range(chosen.shape[1]):
            home, place = _find_peak(peaks, nearest, members)
            chosen[cloud, step] = members[home, place]
            nearest[home, place] = _CHOSEN
            x, y, z = coordinates[home, 0, place], coordinates[home, 1, place], coordinates[home, 2, place]
            for bucket in range(buckets):
                dx = min(max(x, boxes[0, 0, bucket]), boxes[1, 0, bucket]) - x
                dy = min(max(y, boxes[0, 1, bucket]), boxes[1, 1, bucket]) - y
                dz = min(max(z, boxes[0, 2, bucket]), boxes[1, 2, bucket]) - z
                reach[bucket] = rank(dx * dx + dy * dy + dz * dz)
            for bucket in range(buckets):
                if reach[bucket] < peaks[bucket] or bucket == home:
                    peak = nearest[home, place]
                    for i in range(size):
                        dx = coordinates[bucket, 0, i] - x
                        dy = coordinates[bucket, 1, i] - y
                        dz = coordinates[bucket, 2, i] - z
                        distance = min(nearest[bucket, i], rank(dx * dx + dy * dy + dz * dz))
                        nearest[bucket, i] = distance
                        peak = max(peak, distance)
                    peaks[bucket] = peak


@njit
def _find_peak(peaks: ndarray, nearest: ndarray, members: ndarray) -> tuple[int, int]:
    """The bucket and place of the farthest point; of several, the one with the lowest index."""
    peak = peaks[0]
    for bucket in range(len(peaks)):
        peak = max(peak, peaks[bucket])
    home, place, lowest = 0, 0, members.size
    for bucket in range(len(peaks)):
        if peaks[bucket] == peak:
            # Index and place share one number, so that a single vectorised minimum finds both.
            found = members.size << 20
            for i in range(members.shape[1]):
                found = min(found, members[bucket, i] << 20 | i if nearest[bucket, i] == peak else 1 << 62)
            if found >> 20 < lowest:
                home, place, lowest = bucket, found & (1 << 20) - 1, found >> 20
    return home, place


@njit
def _fill_buckets(cloud: ndarray, members: ndarray, coordinates: ndarray, boxes: ndarray) -> None:
    """Deal the points out along the curve, and give each bucket its lower and upper corner."""
    order = _z_order(cloud)
    buckets, size = members.shape
    for bucket in range(buckets):
        for i in range(size):
            members[bucket, i] = order[min(bucket * size + i, len(cloud) - 1)]
        for axis in range(3):
            low = high = cloud[members[bucket, 0], axis]
            for i in range(size):
                value = cloud[members[bucket, i], axis]
                coordinates[bucket, axis, i] = value
                low, high = min(low, value), max(high, value)
            boxes[0, axis, bucket], boxes[1, axis, bucket] = low, high


@njit
def _z_order(cloud: ndarray) -> ndarray:
    """The points' indices by the cell of a grid that they lie in: a counting sort."""
    count = len(cloud)
    bits = min(7, int(np.log2(count)) // 3)
    last = (1 << bits) - 1
    spread = np.zeros(last + 1, np.int32)
    for cell in range(1, last + 1):
        spread[cell] = spread[cell >> 1] << 3 | cell & 1
    cells = np.zeros(count, np.int32)
    for axis in range(3):
        low = high = cloud[0, axis]
        for i in range(count):
            low, high = min(low, cloud[i, axis]), max(high, cloud[i, axis])
        scale = (last + 1) / (high - low + 1e-30)
        for i in range(count):
            position = (cloud[i, axis] - low) * scale
            cells[i] |= spread[int(position) if 0 <= position < last else last] << axis
    starts = np.zeros((1 << 3 * bits) + 1, np.int32)
    for i in range(count):
        starts[cells[i] + 1] += 1
    for cell in range(1, len(starts)):
        starts[cell] += starts[cell - 1]
    order = np.zeros(count, np.int32)
    for i in range(count):
        order[starts[cells[i]]] = i
        starts[cells[i]] += 1
    return order
