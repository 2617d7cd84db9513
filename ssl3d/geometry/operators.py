"""The two searches as torch operators, so that `torch.compile` traces through them.

Each device's kernels are imported at their first use. `torch.library.custom_op` would do the same
job, but it imports Dynamo, which takes seconds.
"""

from functools import partial

import torch
from torch import Tensor

from ssl3d.geometry import backends, plain
from ssl3d.geometry.precision import precise, precise_dtype

_LARGEST_SELECTION = 256
"""For more neighbours than this, sorting all distances is quicker."""


def _empty_farthest(points: Tensor, k: int) -> Tensor:
    return points.new_empty((points.shape[0], k), dtype=torch.int64)


def _farthest(points: Tensor, k: int) -> Tensor:
    chosen = _empty_farthest(points, k)
    if chosen.numel():
        backends.run("farthest", precise(points).contiguous(), chosen)
    return chosen


def _empty_nearest(queries: Tensor, points: Tensor, k: int, floor: float) -> tuple[Tensor, Tensor]:
    shape = (*queries.shape[:2], k)
    return points.new_empty(shape, dtype=torch.int64), points.new_empty(shape, dtype=precise_dtype(points))


def _nearest(queries: Tensor, points: Tensor, k: int, floor: float) -> tuple[Tensor, Tensor]:
    """Return indices and squared distances (B, Q, k). Distances are raised to `floor`, where they tie."""
    index, distances = _empty_nearest(queries, points, k, floor)
    if index.numel():
        search = plain.nearest if k > _LARGEST_SELECTION else partial(backends.run, "nearest")
        search(queries.contiguous(), points.contiguous(), floor, index, distances)
    return index, distances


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
