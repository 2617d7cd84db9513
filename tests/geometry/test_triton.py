"""What can be proved of the GPU kernels without a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ssl3d.geometry import backends, farthest_points, nearest_neighbours

triton = pytest.importorskip("triton")


def test_kernels_match_brute_force_in_the_interpreter():
    paths = [str(Path(__file__).parents[1]), *sys.path]
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-W", "ignore", "-m", "geometry.interpreted"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def compiled(monkeypatch):
    """Turns each launch into a compilation for an H100, specialised as Triton's launcher would."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import JITFunction, mangle_type

    from ssl3d.geometry import cuda

    binaries = []

    def compile_instead(kernel, *arguments, grid, warmup, **keywords):
        values = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
        signature, constants, hints = {}, {}, {}
        for position, parameter in enumerate(kernel.params):
            value = values.pop(parameter.name)
            number = value.data_ptr() if torch.is_tensor(value) else value
            if parameter.is_constexpr or (number == 1 and not parameter.do_not_specialize):
                signature[parameter.name], constants[parameter.name] = "constexpr", value
                continue
            signature[parameter.name] = mangle_type(value)
            if number % 16 == 0 and not parameter.do_not_specialize:
                hints[position,] = [["tt.divisibility", 16]]
        source = ASTSource(kernel, signature, constants, hints)
        binaries.append(triton.compile(source, target=GPUTarget("cuda", 90, 32), options=values))

    monkeypatch.setattr(JITFunction, "run", compile_instead)
    monkeypatch.setattr(backends, "run", lambda search, *arguments: getattr(cuda, search)(*arguments))
    return binaries


@pytest.mark.parametrize(
    ("count", "dtype"),
    [(1, torch.float64), (1024, torch.float32), (8192, torch.float32), (10_000, torch.float64)],
)
def test_sampling_compiles_without_fused_multiply_adds(compiled, count, dtype):
    farthest_points(torch.zeros(1, count, 3, dtype=dtype), 1)
    (binary,) = compiled
    assert binary.asm["cubin"]
    assert "fma.rn" not in binary.asm["ptx"]


@pytest.mark.parametrize(
    ("rows", "count", "width", "dtype"),
    [
        (1, 1, 3, torch.float64),
        (64, 1024, 3, torch.float32),
        (64, 1024, 128, torch.float32),
        (64, 1024, 128, torch.bfloat16),
        (1, 1, 24, torch.bfloat16),
        (1, 1_000_001, 3, torch.float32),
    ],
)
def test_the_neighbour_search_compiles_with_tensor_cores_for_bfloat16_alone(
    compiled, rows, count, width, dtype
):
    nearest_neighbours(torch.zeros(1, rows, width, dtype=dtype), torch.zeros(1, count, width, dtype=dtype), 1)
    measure, select = compiled
    assert measure.asm["cubin"] and select.asm["cubin"]
    assert ("mma" in measure.asm["ptx"]) == (dtype == torch.bfloat16)
