"""The Triton kernels against brute force. Triton picks its interpreter at import, so this is a script."""

import torch
from geometry import oracle
from geometry.oracle import lattice, scattered, spoiled

from ssl3d.geometry import backends, ball_neighbours, cuda, farthest_points, nearest_neighbours, precision

backends.run = lambda search, *arguments: getattr(cuda, search)(*arguments)
# Small limits send small clouds down the paths of large ones.
cuda.sampling.BLOCK_LIMIT = 64
cuda.neighbours.DISTANCES_LIMIT = 500
# The interpreter cannot multiply bfloat16; the kernel is the same for float16.
precision.PRODUCT_DTYPE = torch.float16

assert backends._disagreement(torch.device("cpu")) is None

for count, k in [(1, 1), (20, 20), (64, 9), (150, 12)]:
    for points in scattered(2, count, 3), lattice(2, count, 3).double() + 1e12, torch.ones(1, count, 3):
        assert torch.equal(farthest_points(points, k), oracle.farthest(points, k))
    oracle.assert_distinct_and_in_range(farthest_points(spoiled(2, count, 3), k), count)

for count, k in [(1, 1), (35, 35), (100, 6), (2100, 6)]:
    for points in lattice(3, count, 3), lattice(1, count, 3).double() + 1e12, torch.ones(1, count, 3):
        queries = points[:, -2:]
        assert torch.equal(nearest_neighbours(queries, points, k), oracle.nearest(queries, points, k))
    points = spoiled(2, count, 3)
    oracle.assert_distinct_and_in_range(nearest_neighbours(points[:, -1:], points, k), count)

for dtype in torch.float32, torch.float16:
    for clouds, rows, count, width, k in [(2, 3, 70, 24, 5), (1, 3, 150, 128, 5), (1, 66, 7, 16, 1)]:
        queries, points = lattice(clouds, rows + count, width).to(dtype).split([rows, count], 1)
        assert torch.equal(nearest_neighbours(queries, points, k), oracle.nearest(queries, points, k))
    points = scattered(1, 90, 64).to(dtype)
    found = nearest_neighbours(points[:, :3], points, 8)
    oracle.assert_nearest_up_to_rounding(found, points[:, :3], points)
    points = spoiled(2, 40, 16).to(dtype)
    oracle.assert_distinct_and_in_range(nearest_neighbours(points[:, :2], points, 4), 40)

for points in lattice(2, 100, 3), lattice(2, 100, 3).double():
    queries = torch.cat([points[:, :2], points[:, :1] + 50], 1)
    assert torch.equal(ball_neighbours(queries, points, 3, 6), oracle.ball(queries, points, 3, 6))
