"""Which kernels do a search: numba's on a CPU, and on a GPU Triton's or else plain torch."""

import functools
import importlib
import logging
import os
import shutil
import sysconfig
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from ssl3d.core.errors import WorkFailed
from ssl3d.geometry import plain

log = logging.getLogger(__name__)

Search = Literal["farthest", "nearest"]

_chosen: bool | None = None
"""What `use_triton` was given, or False after a fallback. None tries Triton and falls back."""


class KernelFailed(WorkFailed):
    """A Triton kernel could not be built or launched."""


def use_triton(enabled: bool | None) -> None:
    """Choose a GPU's kernels for the whole process. A CPU always uses numba's.

    With True, a kernel that fails raises `KernelFailed`. With False, plain torch does the searches.
    With None, as at the start, Triton is tried, and left for plain torch with one warning.
    """
    global _chosen
    _chosen = enabled


@functools.cache
def triton_fault(device: torch.device) -> str | None:
    """Return in one line why the Triton kernels do not work on `device`, or None if they do.

    A CPU needs none of them, and so has no fault.
    """
    if device.type != "cuda":
        return None
    return _missing_tool() or _disagreement(device)


def run(search: Search, points: Tensor, *arguments: Any) -> None:
    """Do a search with the kernels for the device of `points`. The arguments are those in `plain`."""
    if points.is_cuda:
        _run_on_gpu(search, points, *arguments)
    else:
        getattr(importlib.import_module("ssl3d.geometry.cpu"), search)(points, *arguments)


def _run_on_gpu(search: Search, points: Tensor, *arguments: Any) -> None:
    if _chosen is None and (fault := triton_fault(points.device)):
        _fall_back(fault)
    if _chosen is not False:
        try:
            return _run_triton(search, points, *arguments)
        except KernelFailed as error:
            if _chosen:
                raise
            _fall_back(str(error))
    return getattr(plain, search)(points, *arguments)


def _fall_back(fault: str) -> None:
    log.warning("Sampling and neighbour searches use plain torch, which is slower. %s", fault)
    use_triton(False)


def _run_triton(search: Search, *arguments: Any) -> None:
    try:
        getattr(importlib.import_module("ssl3d.geometry.cuda"), search)(*arguments)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton, its assembler and the C compiler each have errors of their own.
        # Triton's own messages start with the kernel's source, and end with the cause.
        cause = str(error).strip().splitlines()[-1:] if _is_tritons(error) else str(error).splitlines()[:1]
        reason = ": ".join([type(error).__name__, *cause])
        raise KernelFailed(f"Triton's kernel for the {search} points failed with {reason}") from error


def _is_tritons(error: Exception) -> bool:
    return type(error).__module__.startswith("triton")


def _missing_tool() -> str | None:
    """Name what Triton lacks to build the small C modules that launch its kernels."""
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler, and this node has no {' or '.join(compilers)}."
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        return "Triton needs Python's C headers, and this Python has none."
    return None


def _disagreement(device: torch.device) -> str | None:
    """Run both searches with Triton and with plain torch, and say where they differ."""
    # Small whole numbers have exact distances in any order of summation, and many ties.
    random = torch.Generator().manual_seed(0)
    points = torch.randint(-4, 5, (2, 80, 3), generator=random, device="cpu").to(device, torch.float32)

    chosen = points.new_zeros((2, len(points), 8), dtype=torch.int64)
    index = points.new_zeros((2, *points.shape[:2], 8), dtype=torch.int64)
    distances = points.new_zeros(index.shape)
    plain.farthest(points, chosen[0])
    plain.nearest(points, points, 0.0, index[0], distances[0])
    try:
        _run_triton("farthest", points, chosen[1])
        _run_triton("nearest", points, points, 0.0, index[1], distances[1])
    except KernelFailed as error:
        return str(error)
    if not all(torch.equal(*pair) for pair in (chosen, index, distances)):
        return "Triton's kernels choose other points than plain torch does."
    return None
