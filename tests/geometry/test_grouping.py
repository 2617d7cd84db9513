"""What is built on the searches."""

import pytest
import torch
from geometry import oracle
from geometry.oracle import lattice, scattered

from ssl3d.geometry import chamfer, interpolate, make_patches, normalise, random_indices, take


@pytest.mark.parametrize("trailing", [(), (5,), (4, 3)])
def test_take_indexes_each_cloud_by_its_own_index(device, trailing):
    values = scattered(9, 2, *trailing).transpose(0, 1).to(device).requires_grad_()
    index = (torch.arange(24, device=device) * 7 % 9).view(2, 3, 4)
    results = take(values, index), torch.stack([cloud[own] for cloud, own in zip(values, index, strict=True)])
    assert torch.equal(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), values) for result in results))


def test_patches_are_the_neighbours_of_the_farthest_points(device):
    points = lattice(2, 100, 3)
    patches = make_patches(points.to(device), 6, 5)
    centres = take(points, oracle.farthest(points, 6))
    assert torch.equal(patches.centres.cpu(), centres)
    assert torch.equal(patches.cloud().cpu(), take(points, oracle.nearest(centres, points, 5)).flatten(1, 2))
    last = patches.select(torch.tensor([[5], [5]], device=device))
    assert torch.equal(last.points, patches.points[:, 5:])


@pytest.mark.parametrize(
    ("batch", "counts"), [((), (1, 4)), ((2, 3), (32, 20)), ((2,), (200, 90)), ((0,), (4, 4))]
)
def test_chamfer_has_the_value_and_gradients_of_its_definition(device, batch, counts):
    clouds = [scattered(*batch, count, 3, seed=count).to(device).requires_grad_() for count in counts]
    distances = (clouds[0].unsqueeze(-2) - clouds[1].unsqueeze(-3)).square().sum(-1)
    results = chamfer(*clouds), distances.min(-1).values.mean(-1) + distances.min(-2).values.mean(-1)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), clouds) for result in results))


def test_chamfer_is_float32_under_autocast_and_does_not_hide_nan(device):
    first, second = scattered(2, 16, 3).to(device).bfloat16().split(8, 1)
    first[1, 3, 0] = torch.nan
    with torch.autocast(device, torch.bfloat16):
        found = chamfer(first, second)
    torch.testing.assert_close(found, chamfer(first.float(), second.float()), equal_nan=True)
    assert found.isnan().tolist() == [False, True]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_interpolation_weighs_the_nearest_three(device, dtype):
    points = torch.tensor([[[1, 0, 0], [0, 1, 0], [0, 0, 2], [9, 9, 9]]], dtype=dtype, device=device)
    features = torch.tensor([[[9.0], [0.0], [18.0], [99.0]]], dtype=dtype, device=device)
    queries = torch.cat([torch.zeros_like(points[:, :1]), points[:, :1]], 1)
    torch.testing.assert_close(interpolate(queries, points, features), features.new_tensor([[[6], [9]]]))
    torch.testing.assert_close(
        interpolate(queries, points[:, :1], features[:, :1]), features.new_full((1, 2, 1), 9)
    )


def test_random_indices_are_distinct_and_cover_the_cloud_evenly():
    torch.manual_seed(0)
    index = random_indices(torch.zeros(2000, 10, 3), 4)
    oracle.assert_distinct_and_in_range(index, 10)
    assert (index.flatten().bincount() - 800).abs().max() < 90


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_normalising_can_be_undone(dtype):
    points = (scattered(2, 500, 3) * 300 + 5000).to(dtype)
    unit, centre, scale = normalise(points)
    assert unit.dtype == centre.dtype == scale.dtype == dtype
    assert unit.mean(1).abs().max() < 1e-3
    torch.testing.assert_close(unit.norm(dim=2).max(1).values, torch.ones(2, dtype=dtype))
    torch.testing.assert_close(unit * scale[:, None, None] + centre[:, None], points)


def test_a_cloud_of_one_repeated_point_goes_to_the_origin():
    unit, centre, scale = normalise(torch.full((1001, 3), 0.1))
    assert not unit.any() and scale == 1 and torch.equal(centre, torch.full((3,), 0.1))


@pytest.mark.parametrize(
    "call",
    [
        lambda points: take(points, torch.zeros(3, 1, dtype=torch.int64)),
        lambda points: chamfer(points, points[:1]),
        lambda points: chamfer(points, points[:, :0]),
        lambda points: interpolate(points, points, points[:, :4]),
        lambda points: random_indices(points[0, 0], 1),
        lambda points: normalise(points[:, :0]),
    ],
)
def test_bad_shapes_are_refused(call):
    with pytest.raises(ValueError, match=r"\(\d"):
        call(torch.zeros(2, 9, 3))
