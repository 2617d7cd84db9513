"""A GPU's way from Triton to plain torch, taken here with tensors on the CPU."""

import sys
import sysconfig
from types import SimpleNamespace

import pytest
import torch
from geometry import oracle
from geometry.oracle import lattice, scattered

from ssl3d.geometry import (
    KernelFailed,
    backends,
    farthest_points,
    nearest_neighbours,
    operators,
    plain,
    triton_fault,
    use_triton,
)

GPU = torch.device("cuda", 0)
POINTS = lattice(2, 50, 3)


@pytest.fixture
def kernels(monkeypatch):
    """Sends searches down a GPU's path, where working stand-ins take the place of Triton's kernels."""
    stand_ins = SimpleNamespace(farthest=plain.farthest, nearest=plain.nearest)
    monkeypatch.setitem(sys.modules, "ssl3d.geometry.cuda", stand_ins)
    monkeypatch.setattr(backends, "run", backends._run_on_gpu)
    monkeypatch.setattr(backends, "_chosen", None)
    return stand_ins


def failing(error):
    def kernel(*_):
        raise error

    return kernel


def assert_searches_are_right():
    assert torch.equal(farthest_points(POINTS, 9), oracle.farthest(POINTS, 9))
    assert torch.equal(nearest_neighbours(POINTS, POINTS, 5), oracle.nearest(POINTS, POINTS, 5))


def test_a_missing_compiler_or_header_is_a_fault(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "has no no-such-compiler" in triton_fault.__wrapped__(GPU)
    assert triton_fault(torch.device("cpu")) is None
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setattr(sysconfig, "get_path", lambda _: tmp_path)
    assert "C headers" in triton_fault.__wrapped__(GPU)


@pytest.mark.parametrize("search", ["farthest", "nearest"])
def test_a_kernel_that_fails_or_errs_is_a_fault(kernels, search):
    assert backends._disagreement(POINTS.device) is None
    setattr(kernels, search, lambda *_: None)
    assert "other points" in backends._disagreement(POINTS.device)
    setattr(kernels, search, failing(OSError("Stale file handle\nand more")))
    assert backends._disagreement(POINTS.device).endswith("OSError: Stale file handle")


@pytest.mark.parametrize("known_before", [True, False])
def test_left_alone_the_searches_fall_back_with_one_warning(kernels, monkeypatch, known_before):
    warnings = []
    monkeypatch.setattr(backends.log, "warning", lambda text, fault: warnings.append(text % fault))
    if known_before:
        monkeypatch.setattr(backends, "triton_fault", lambda _: "no compiler")
        kernels.farthest = kernels.nearest = lambda *_: None
    else:
        kernels.farthest = kernels.nearest = failing(RuntimeError("no compiler"))
    assert_searches_are_right()
    (warning,) = warnings
    assert "plain torch" in warning and "no compiler" in warning


def test_once_chosen_triton_raises_and_plain_torch_does_without_it(kernels):
    kernels.farthest = kernels.nearest = failing(RuntimeError("ptxas died"))
    use_triton(True)
    with pytest.raises(KernelFailed, match="ptxas died"):
        farthest_points(POINTS, 3)
    use_triton(False)
    assert_searches_are_right()


def test_a_full_card_is_not_tritons_fault(kernels):
    kernels.farthest = failing(torch.OutOfMemoryError())
    with pytest.raises(torch.OutOfMemoryError):
        farthest_points(POINTS, 3)


@pytest.mark.parametrize("width", [3, 64])
def test_plain_distances_are_the_kernels_bit_for_bit(device, width, monkeypatch):
    monkeypatch.setattr(plain, "DISTANCES_LIMIT", 5000)
    points = scattered(3, 200, width).to(device)
    index, distances = operators.nearest(points, points, 20, 0.0)
    found = torch.empty_like(index), torch.empty_like(distances)
    plain.nearest(points, points, 0.0, *found)
    assert torch.equal(found[0], index) and torch.equal(found[1], distances)


def test_products_of_bfloat16_features_measure_as_differences_do():
    features = scattered(2, 40, 32).bfloat16().float()
    expected = oracle.squared_distances(features[:, :7], features).float()
    torch.testing.assert_close(
        plain._measure_products(features[:, :7], features), expected, rtol=0, atol=1e-4
    )


@pytest.mark.gpu
def test_triton_works_on_this_gpu():
    assert triton_fault(GPU) is None
