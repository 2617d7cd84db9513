import pytest

from ssl3d.geometry import backends

on_gpu = pytest.mark.gpu


@pytest.fixture(
    params=["numba", "plain", pytest.param("triton", marks=on_gpu), pytest.param("gpu-plain", marks=on_gpu)]
)
def device(request, monkeypatch):
    """A device, with each kind of kernel that can run on it. The GPU's plain kernels also run on a CPU."""
    monkeypatch.setattr(backends, "_chosen", request.param == "triton")
    if request.param == "plain":
        monkeypatch.setattr(backends, "run", backends._run_on_gpu)
    return "cuda" if request.node.get_closest_marker("gpu") else "cpu"
