"""Both devices' kernels against brute force, through the public functions."""

import pytest
import torch
from geometry import oracle
from geometry.oracle import lattice, scattered, spoiled

from ssl3d.geometry import ball_neighbours, farthest_points, make_patches, nearest_neighbours

CLOUDS = {
    "scattered": scattered,
    "lattice": lattice,
    "flat": lambda *shape: lattice(*shape) * torch.tensor([1, 0, 1]),
    "one point": lambda *shape: torch.full(shape, 0.3),
    "far": lambda *shape: lattice(*shape) + 1e6,
    "float64": lambda *shape: lattice(*shape).double() + 1e12,
}


@pytest.mark.parametrize("kind", CLOUDS)
@pytest.mark.parametrize(("count", "k"), [(1, 1), (2, 2), (129, 129), (1024, 64), (8192, 40), (20_001, 30)])
def test_farthest_points_are_those_of_brute_force(device, kind, count, k):
    points = CLOUDS[kind](2, count, 3)
    assert torch.equal(farthest_points(points.to(device), k).cpu(), oracle.farthest(points, k))


@pytest.mark.parametrize("kind", [kind for kind in CLOUDS if kind != "scattered"])
@pytest.mark.parametrize(
    ("count", "k"), [(1, 1), (33, 1), (33, 33), (256, 256), (300, 300), (1024, 20), (8193, 40), (20_001, 3)]
)
def test_neighbours_come_nearest_first_with_ties_to_the_lower_index(device, kind, count, k):
    queries, points = CLOUDS[kind](2, count + 11, 3).split([11, count], 1)
    found = nearest_neighbours(queries.to(device), points.to(device), k)
    assert torch.equal(found.cpu(), oracle.nearest(queries, points, k))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64])
@pytest.mark.parametrize("width", [1, 3, 24, 64, 128])
def test_neighbours_in_any_dimension_and_precision(device, width, dtype):
    points = lattice(2, 150, width).to(dtype)
    found = nearest_neighbours(points.to(device), points.to(device), 20)
    assert torch.equal(found.cpu(), oracle.nearest(points, points, 20))


@pytest.mark.parametrize("width", [3, 64])
def test_neighbours_lose_no_digits_far_from_the_origin_or_under_autocast(device, width):
    points = scattered(2, 300, width) + 1000
    with torch.autocast(device, torch.bfloat16):
        found = nearest_neighbours(points.to(device), points.to(device), 40)
    oracle.assert_nearest_up_to_rounding(found.cpu(), points, points)


def test_bfloat16_features_are_searched_in_float32(device):
    points = scattered(2, 300, 64).bfloat16()
    found = nearest_neighbours(points.to(device), points.to(device), 20)
    oracle.assert_nearest_up_to_rounding(found.cpu(), points, points)


@pytest.mark.parametrize(("count", "k"), [(5, 8), (500, 16), (500, 300), (9000, 32)])
@pytest.mark.parametrize("radius", [0, 2, 2.1, 100])
def test_a_ball_holds_its_lowest_indices_padded_with_the_first(device, count, k, radius):
    queries, points = lattice(2, 9, 3, seed=1), lattice(2, count, 3)
    found = ball_neighbours(queries.to(device), points.to(device), radius, k)
    assert torch.equal(found.cpu(), oracle.ball(queries, points, radius, k))


@pytest.mark.parametrize(("count", "k"), [(7, 7), (300, 20), (300, 300), (9000, 20)])
def test_non_finite_points_give_valid_indices(device, count, k):
    points = spoiled(2, count, 3).to(device)
    oracle.assert_distinct_and_in_range(farthest_points(points, k), count)
    oracle.assert_distinct_and_in_range(nearest_neighbours(points[:, :512], points, k), count)
    inside = ball_neighbours(points[:, :50], points, 0.5, k)
    assert inside.min() >= 0 and inside.max() < count


@pytest.mark.parametrize("kind", [kind for kind in CLOUDS if kind != "scattered"])
def test_many_queries_in_a_large_cloud(device, kind):
    """On a CPU these go through buckets. The last bucket holds one point."""
    queries, points = CLOUDS[kind](1, 512 + 2049, 3).split([512, 2049], 1)
    expected = oracle.nearest(queries, points, 200)
    for k in 1, 20, 200:
        assert torch.equal(
            nearest_neighbours(queries.to(device), points.to(device), k).cpu(), expected[..., :k]
        )
    found = ball_neighbours(queries.to(device), points.to(device), 2, 16)
    assert torch.equal(found.cpu(), oracle.ball(queries, points, 2, 16))


def test_strided_input_that_needs_gradients(device):
    points = lattice(3, 200, 2).permute(2, 1, 0)[:, ::2]
    moved = points.to(device).requires_grad_()
    assert torch.equal(farthest_points(moved, 10).cpu(), oracle.farthest(points, 10))
    assert torch.equal(
        nearest_neighbours(moved[:, ::3], moved, 5).cpu(), oracle.nearest(points[:, ::3], points, 5)
    )


def test_nothing_to_search(device):
    none, some = torch.zeros(0, 9, 3, device=device), torch.zeros(2, 9, 3, device=device)
    assert make_patches(none, 4, 2).points.shape == (0, 4, 2, 3)
    assert ball_neighbours(none, none, 1, 4).shape == (0, 9, 4)
    assert farthest_points(some, 0).shape == (2, 0)
    assert nearest_neighbours(some[:, :0], some, 2).shape == (2, 0, 2)


def test_a_million_points(device):
    points = lattice(1, 1_000_000, 3)
    chosen = farthest_points(points.to(device), 4).cpu()
    assert torch.equal(chosen, oracle.farthest(points, 4))
    found = nearest_neighbours(points[:, :1].to(device), points.to(device), 32)
    assert torch.equal(found.cpu(), oracle.nearest(points[:, :1], points, 32))


@pytest.mark.parametrize(
    ("search", "message"),
    [
        (lambda points: farthest_points(points, 10), "10 of 9"),
        (lambda points: farthest_points(points, -1), "-1 of 9"),
        (lambda points: farthest_points(points[0], 1), r"\(B, N, 3\)"),
        (lambda points: farthest_points(points.mT, 1), r"\(B, N, 3\)"),
        (lambda points: nearest_neighbours(points, points, 10), "10 neighbours among 9"),
        (lambda points: nearest_neighbours(points[:1], points, 1), "agree in B and D"),
        (lambda points: nearest_neighbours(points[..., :2], points, 1), "agree in B and D"),
        (lambda points: nearest_neighbours(points.to("meta"), points, 1), "on meta"),
        (lambda points: ball_neighbours(points, points, -1, 1), "radius of -1"),
        (lambda points: ball_neighbours(points, points[:, :0], 1, 1), "among 0 points"),
    ],
)
def test_bad_arguments_are_named(search, message):
    with pytest.raises(ValueError, match=message):
        search(torch.zeros(2, 9, 3))


@pytest.mark.gpu
def test_a_cuda_graph_replays_the_searches_on_new_points():
    def search(points):
        features = points.repeat(1, 1, 16).bfloat16()
        return [
            farthest_points(points, 64),
            nearest_neighbours(points, points, 20),
            nearest_neighbours(features, features, 20),
            ball_neighbours(points, points, 2, 16),
        ]

    points, fresh = lattice(40, 1024, 3).cuda(), lattice(40, 1024, 3, seed=1)
    search(points)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = search(points)
    points.copy_(fresh)
    graph.replay()
    for replayed, expected in zip(found, search(fresh), strict=True):
        assert torch.equal(replayed.cpu(), expected)
