"""Cutting a search into pieces that bound its memory."""

from collections.abc import Iterator

from torch import Tensor


def chunks(queries: Tensor, points: Tensor, limit: int) -> Iterator[tuple[slice, slice]]:
    """Yield slices of the clouds and of their queries, each with at most `limit` distances or one query.

    A block holds whole clouds or part of one, so it is contiguous in a (clouds, queries, ...) tensor.
    """
    clouds, count, _ = queries.shape
    rows = max(1, limit // points.shape[1])
    together = max(1, rows // count)
    for cloud in range(0, clouds, together):
        for query in range(0, count, rows):
            yield slice(cloud, cloud + together), slice(query, query + rows)
