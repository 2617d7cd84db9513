from collections.abc import Iterator

from torch import Tensor


def blocks(queries: Tensor, points: Tensor, limit: int) -> Iterator[tuple[slice, slice]]:
    """Slices of clouds and of their queries with at most `limit` distances each, or one query's.

    A block holds whole clouds or part of one, so it is contiguous in a (clouds, queries, ...) tensor.
    """
    clouds, count, _ = queries.shape
    rows = max(1, limit // points.shape[1])
    together = max(1, rows // count)
    for cloud in range(0, clouds, together):
        for query in range(0, count, rows):
            yield slice(cloud, cloud + together), slice(query, query + rows)
