"""The CPU kernels among threads, forks, compilers and read-only folders."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from geometry.oracle import scattered
from numba.core.caching import CacheImpl

from ssl3d.geometry import (
    ball_neighbours,
    chamfer,
    farthest_points,
    interpolate,
    make_patches,
    nearest_neighbours,
    take,
)
from ssl3d.geometry.cpu.runtime import kernel


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def search(clouds):
    points = scattered(clouds, 1500, 3)
    return farthest_points(points, 400).tolist(), nearest_neighbours(points, points, 3).tolist()


@pytest.mark.parametrize("clouds", [1, 9])
def test_the_number_of_threads_and_of_callers_changes_nothing(threads, clouds):
    alone = search(clouds)
    threads(3)
    with ThreadPoolExecutor(2) as callers:
        assert list(callers.map(search, [clouds] * 2)) == [alone] * 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_can_search_after_its_parent_has(threads):
    threads(2)
    expected = search(2)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(search, [2]).get(timeout=60) == expected


@pytest.mark.parametrize("width", [3, 64])
def test_the_gradient_of_take_is_repeatable_on_several_threads(threads, width):
    threads(3)
    values = scattered(1, 8, width).requires_grad_()
    index = torch.arange(30_000).view(1, -1) % 8
    incoming = scattered(1, 30_000, width)
    first, *others = (torch.autograd.grad(take(values, index), values, incoming)[0] for _ in range(4))
    assert all(torch.equal(first, other) for other in others)


def test_kernels_run_where_no_cache_can_be_written(monkeypatch):
    def double(value):
        return 2 * value

    # numba's view of a machine on which every cache folder is read-only; root can write anywhere.
    monkeypatch.setattr(CacheImpl, "_locator_classes", [])
    assert kernel(double)(4) == 8


def test_heavy_libraries_load_only_when_needed():
    script = """
import sys, torch, ssl3d.geometry
assert "numba" not in sys.modules
ssl3d.geometry.make_patches(torch.rand(1, 9, 3), 2, 2)
assert not {"triton", "torch._dynamo"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("device", "backend"), [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=pytest.mark.gpu)]
)
def test_everything_compiles_as_one_graph(device, backend):
    def loss(points):
        patches = make_patches(points, 8, 4)
        balls = take(points, ball_neighbours(patches.centres, points, 1.0, 4))
        return (
            chamfer(patches.points, balls).sum() + interpolate(points, patches.centres, balls[:, :, 0]).sum()
        )

    points = scattered(2, 50, 3).to(device).requires_grad_()
    results = loss(points), torch.compile(loss, fullgraph=True, backend=backend)(points)
    torch.testing.assert_close(*results)
    gradients = (torch.autograd.grad(result, points) for result in results)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_the_operators_describe_their_results_truly():
    points = scattered(2, 9, 3).bfloat16()
    checks = ("test_schema", "test_faketensor")
    for operator, arguments in [("farthest", (points, 4)), ("nearest", (points[:, :5], points, 4, 0.0))]:
        report = torch.library.opcheck(getattr(torch.ops.ssl3d, operator), arguments, test_utils=checks)
        assert set(report.values()) == {"SUCCESS"}
