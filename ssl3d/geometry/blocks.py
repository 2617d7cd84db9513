from collections.abc import Iterator


def blocks(clouds: int, queries: int, points: int, limit: int) -> Iterator[tuple[slice, slice]]:
    """Slices of clouds and of their queries with at most `limit` distances each, or one query's.

    A block holds whole clouds or part of one, so it is contiguous in a (clouds, queries, ...) tensor.
    """
    rows = max(1, limit // points)
    together = max(1, rows // queries)
    for cloud in range(0, clouds, together):
        for query in range(0, queries, rows):
            yield slice(cloud, cloud + together), slice(query, query + rows)
