"""Brute force, and the clouds on which the kernels must agree with it."""

import torch


def squared_distances(queries, points):
    return (queries.double().unsqueeze(2) - points.double().unsqueeze(1)).square().sum(-1)


def farthest(points, k):
    rows = torch.arange(len(points))
    nearest = torch.full(points.shape[:2], torch.inf, dtype=points.dtype)
    chosen = [torch.zeros_like(rows)]
    for _ in range(k - 1):
        x, y, z = (points - points[rows, chosen[-1], None]).square().unbind(-1)
        nearest = nearest.minimum(x + y + z).scatter(1, chosen[-1][:, None], -1.0)
        chosen.append(nearest.argmax(1))
    return torch.stack(chosen, 1)


def nearest(queries, points, k):
    return squared_distances(queries, points).sort(stable=True).indices[..., :k]


def ball(queries, points, radius, k):
    found = []
    for row in squared_distances(queries, points).flatten(0, 1):
        inside = (row <= radius**2).nonzero().flatten().tolist() or [int(row.argmin())]
        found.append((inside + inside[:1] * k)[:k])
    return torch.tensor(found).view(*queries.shape[:2], k)


def scattered(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def lattice(*shape, seed=0):
    """Small whole numbers: every distance is exact in any precision, and many tie."""
    return (scattered(*shape, seed=seed) * 3).round()


def spoiled(*shape):
    """Clouds with NaN, infinite and overflowing coordinates. The first is NaN throughout."""
    points = scattered(*shape)
    for offset, value in enumerate([torch.nan, -torch.nan, torch.inf, -torch.inf, 3e38]):
        points.view(-1)[offset::17] = value
    points[0] = torch.nan
    return points


def assert_distinct_and_in_range(index, count):
    assert index.min() >= 0 and index.max() < count
    assert (index.sort().values.diff() > 0).all()


def assert_nearest_up_to_rounding(index, queries, points, rtol=1e-5, atol=0.0):
    distances = squared_distances(queries, points)
    assert_distinct_and_in_range(index, points.shape[1])
    expected = distances.sort().values[..., : index.shape[2]]
    torch.testing.assert_close(distances.gather(2, index), expected, rtol=rtol, atol=atol)
