"""Farthest point sampling over buckets of nearby points, which skips those that a new sample cannot reach.

The result is that of the plain algorithm, bit for bit.
"""

import numpy as np
from numba import njit
from numpy import ndarray
from torch import Tensor

from ssl3d.geometry.cpu.buckets import make_buckets, rank_boxes
from ssl3d.geometry.cpu.runtime import kernel, run, threads_for
from ssl3d.geometry.cpu.vectors import rank

_CHOSEN = -1
"""The rank of a chosen point. It is below all others, so no point is taken twice, even among duplicates."""


def farthest(points: Tensor, chosen: Tensor) -> None:
    """Fill `chosen` (B, k) from contiguous `points` (B, N, 3)."""
    clouds, count, _ = points.shape
    threads = threads_for(count * chosen.numel())
    unreached = np.iinfo(f"i{points.element_size()}")
    run(_sample, clouds, threads, points.numpy(), chosen.numpy(), unreached.dtype.type(unreached.max))


@kernel
def _sample(first: int, stop: int, points: ndarray, chosen: ndarray, unreached: np.integer) -> None:
    count = points.shape[1]
    for cloud in range(first, stop):
        members, coordinates, boxes = make_buckets(points[cloud])
        buckets, size = members.shape
        nearest = np.full((buckets, size), unreached)
        for padding in range(count, members.size):
            nearest[buckets - 1, padding % size] = _CHOSEN
        peaks, reach = np.full(buckets, unreached), np.full(buckets, unreached)
        for step in range(chosen.shape[1]):
            home, place = _find_peak(peaks, nearest, members)
            chosen[cloud, step] = members[home, place]
            nearest[home, place] = _CHOSEN
            x, y, z = coordinates[home, 0, place], coordinates[home, 1, place], coordinates[home, 2, place]
            rank_boxes(boxes, x, y, z, reach)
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
    """Return the bucket and place of the farthest point. Of several, the one with the lowest index wins."""
    peak = peaks[0]
    for bucket in range(len(peaks)):
        peak = max(peak, peaks[bucket])
    home, place, lowest = 0, 0, members.size
    for bucket in range(len(peaks)):
        if peaks[bucket] == peak:
            # Index and place share one number, so that a single vectorised minimum finds both.
            found = 1 << 62
            for i in range(members.shape[1]):
                found = min(found, members[bucket, i] << 20 | i if nearest[bucket, i] == peak else 1 << 62)
            if found >> 20 < lowest:
                home, place, lowest = bucket, found & (1 << 20) - 1, found >> 20
    return home, place
