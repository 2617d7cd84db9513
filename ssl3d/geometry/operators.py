"""The two searches as torch operators, so that `torch.compile` traces through them.

Each device's kernels are imported at their first use. `torch.library.custom_op` would do the same
job, but it imports Dynamo, which takes seconds.
"""

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

from ssl3d.geometry.blocks import blocks
from ssl3d.geometry.compiler import require_c_compiler
from ssl3d.geometry.precision import precise, precise_dtype

_LARGEST_SELECTION = 256
"""For more neighbours than this, sorting all distances is quicker."""


@functools.cache
def kernels(device: str) -> ModuleType:
    if device == "cuda":
        require_c_compiler()
    return importlib.import_module(f"ssl3d.geometry.{device}")


def _empty_farthest(points: Tensor, k: int) -> Tensor:
    return points.new_empty((points.shape[0], k), dtype=torch.int64)


def _farthest(points: Tensor, k: int) -> Tensor:
    chosen = _empty_farthest(points, k)
    if chosen.numel():
        kernels(points.device.type).farthest(precise(points).contiguous(), chosen)
    return chosen


def _empty_nearest(queries: Tensor, points: Tensor, k: int, floor: float) -> tuple[Tensor, Tensor]:
    shape = (*queries.shape[:2], k)
    return points.new_empty(shape, dtype=torch.int64), points.new_empty(shape, dtype=precise_dtype(points))


def _nearest(queries: Tensor, points: Tensor, k: int, floor: float) -> tuple[Tensor, Tensor]:
    """Indices and squared distances (B, Q, k). Distances are raised to `floor`, so all below it tie."""
    index, distances = _empty_nearest(queries, points, k, floor)
    if index.numel():
        search = _sort if k > _LARGEST_SELECTION else kernels(points.device.type).nearest
        search(queries.contiguous(), points.contiguous(), floor, index, distances)
    return index, distances


def _sort(queries: Tensor, points: Tensor, floor: float, index: Tensor, distances: Tensor) -> None:
    k = index.shape[2]
    for clouds, rows in blocks(queries, points, limit=2**22):
        squares = distances.new_zeros((*index[clouds, rows].shape[:2], points.shape[1]))
        for query, point in zip(queries[clouds, rows].unbind(2), points[clouds].unbind(2), strict=True):
            squares += (query[:, :, None].to(squares.dtype) - point[:, None]).square()
        ordered = squares.clamp(min=floor).sort(stable=True)
        index[clouds, rows], distances[clouds, rows] = ordered.indices[..., :k], ordered.values[..., :k]


_library = torch.library.Library("ssl3d", "FRAGMENT")
_library.define("farthest(Tensor points, SymInt k) -> Tensor")
_library.define("nearest(Tensor queries, Tensor points, SymInt k, float floor) -> (Tensor, Tensor)")
for _device in ("CPU", "CUDA"):
    _library.impl("farthest", _farthest, _device)
    _library.impl("nearest", _nearest, _device)
torch.library.register_fake("ssl3d::farthest", _empty_farthest, lib=_library)
torch.library.register_fake("ssl3d::nearest", _empty_nearest, lib=_library)

farthest = torch.ops.ssl3d.farthest.default
nearest = torch.ops.ssl3d.nearest.default
