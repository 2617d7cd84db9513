"""The k smallest of a query's distances.

Sorting costs more than measuring, so few distances get sorted. They are dealt into groups; the k-th
smallest of the groups' minima bounds the k-th distance, and little more than k lie within that bound.
"""

import numpy as np
from numba import njit
from numpy import ndarray

from ssl3d.geometry.cpu.vectors import rank


@njit
def make_scratch(count: int, ranks: ndarray) -> tuple[ndarray, ndarray]:
    """Return the arrays that `merge` works in, for `count` distances at a time and `ranks` (..., k)."""
    k = ranks.shape[-1]
    groups = 64 * (1 + max(2 * k, int((k * count) ** 0.5)) // 80)
    return np.zeros(groups, ranks.dtype), np.zeros((2, count + 1), np.uint32)


# It allocates nothing, so it need not count references, which would slow it by a fifth.
@njit(_nrt=False)  # type: ignore[call-overload]
def merge(
    distances: ndarray,
    members: ndarray,
    count: int,
    floor: int,
    ranks: ndarray,
    index: ndarray,
    filled: int,
    minima: ndarray,
    lists: ndarray,
) -> int:
    """Merge `count` `members`, at their `distances`, into a query's sorted `ranks` and `index` (k,).

    `filled` is how many of the k places are taken, and the result is how many are afterwards.
    """
    k, groups = len(index), min(len(minima), count)
    for group in range(groups):
        minima[group] = rank(distances[group])
    for start in range(groups, count, groups):
        for group in range(min(groups, count - start)):
            # Unsigned, or the check for a negative index would keep the loop from being vectorised.
            minima[group] = min(minima[group], rank(distances[np.uint64(start + group)]))
    bound = ranks[k - 1] if filled == k else max(floor, _bound(minima, groups, k))

    # Both lists are written without a branch, which the processor could not predict.
    near = candidates = 0
    for group in range(groups):
        lists[0, np.uint64(near)] = group
        near += minima[group] <= bound
    for start in range(0, count, groups):
        for j in range(near):
            i = start + lists[0, j]
            if i < count:
                lists[1, np.uint64(candidates)] = i
                candidates += rank(distances[np.uint64(i)]) <= bound

    for j in range(candidates):
        distance, member = max(floor, rank(distances[lists[1, j]])), members[lists[1, j]]
        place = filled
        while place > 0 and (
            ranks[place - 1] > distance or (ranks[place - 1] == distance and index[place - 1] > member)
        ):
            if place < k:
                ranks[place], index[place] = ranks[place - 1], index[place - 1]
            place -= 1
        if place < k:
            ranks[place], index[place] = distance, member
        filled = min(filled + 1, k)
    return filled


@njit(inline="always")
def _bound(minima: ndarray, groups: int, k: int) -> int:
    """Find by bisection a rank that `k` of the groups' `minima`, or a few more, do not exceed."""
    low = high = minima[0]
    for group in range(groups):
        low, high = min(low, minima[group]), max(high, minima[group])
    if k == 1:
        return low
    while low < high:
        middle = minima.dtype.type(low + (high - low) // 2)
        within = np.int32(0)
        for group in range(groups):
            within = np.int32(within + (minima[group] <= middle))
        if within < k:
            low = minima.dtype.type(middle + 1)
        elif within > k + 1:
            high = middle
        else:
            return middle
    return high
