"""A cloud cut into buckets of nearby points, so that a search can skip most of it."""

import numpy as np
from numba import njit
from numpy import ndarray

from ssl3d.geometry.cpu.vectors import rank

_BINS = 256


@njit
def make_buckets(cloud: ndarray) -> tuple[ndarray, ndarray, ndarray]:
    """Return the buckets' members (G, S), their coordinates (G, 3, S), and the boxes' corners (2, 3, G).

    They are the leaves of a k-d tree that cuts each part in four. The last is padded with its last point.
    """
    count = len(cloud)
    size = 128 * (1 + int(count**0.5) // 256)
    buckets = -(-count // size)
    # Each level sorts from one half of these into the other.
    order, axes = np.empty((2, count), np.int64), np.empty((2, 3, count), cloud.dtype)
    for i in range(count):
        order[0, i] = i
        for axis in range(3):
            axes[0, axis, i] = cloud[i, axis]
    part, half = size, 0
    while part < count:
        part *= 4
    while part > size:
        for start in range(0, count, part):
            _sort_along_longest_axis(order, axes, half, start, min(start + part, count))
        part, half = part // 4, 1 - half

    members = np.empty((buckets, size), np.int64)
    coordinates = np.empty((buckets, 3, size), cloud.dtype)
    boxes = np.empty((2, 3, buckets), cloud.dtype)
    for bucket in range(buckets):
        for i in range(size):
            source = min(bucket * size + i, count - 1)
            members[bucket, i] = order[half, source]
            for axis in range(3):
                coordinates[bucket, axis, i] = axes[half, axis, source]
        for axis in range(3):
            boxes[0, axis, bucket], boxes[1, axis, bucket] = _extent(coordinates[bucket, axis])
    return members, coordinates, boxes


@njit(inline="always")
def rank_boxes(boxes: ndarray, x: float, y: float, z: float, reach: ndarray) -> None:
    """Fill `reach` (G,) with the rank of each box's squared distance, which none of its points is below."""
    for bucket in range(len(reach)):
        dx = min(max(x, boxes[0, 0, bucket]), boxes[1, 0, bucket]) - x
        dy = min(max(y, boxes[0, 1, bucket]), boxes[1, 1, bucket]) - y
        dz = min(max(z, boxes[0, 2, bucket]), boxes[1, 2, bucket]) - z
        reach[bucket] = rank(dx * dx + dy * dy + dz * dz)


@njit
def _sort_along_longest_axis(order: ndarray, axes: ndarray, half: int, start: int, stop: int) -> None:
    """Sort by counting into bins. That is rough, so boxes overlap a little, but no result changes."""
    longest, origin, length = 0, 0.0, 1e-30
    for axis in range(3):
        low, high = _extent(axes[half, axis, start : stop : 1 + (stop - start) // 64])
        if high - low > length:
            longest, origin, length = axis, low, high - low
    bins, ends = np.empty(stop - start, np.uint8), np.zeros(_BINS, np.int64)
    for i in range(stop - start):
        position = (axes[half, longest, start + i] - origin) * (_BINS / length)
        bins[i] = int(min(position, _BINS - 1)) if position > 0 else 0
        ends[bins[i]] += 1
    for i in range(1, _BINS):
        ends[i] += ends[i - 1]
    for i in range(stop - start):
        ends[bins[i]] -= 1
        place = start + ends[bins[i]]
        order[1 - half, place] = order[half, start + i]
        for axis in range(3):
            axes[1 - half, axis, place] = axes[half, axis, start + i]


@njit
def _extent(values: ndarray) -> tuple[float, float]:
    low = high = values[0]
    for i in range(len(values)):
        low, high = min(low, values[i]), max(high, values[i])
    return low, high
