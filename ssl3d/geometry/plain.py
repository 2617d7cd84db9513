"""The searches in plain torch, for a GPU on which Triton does not work.

They round as the Triton kernels do, so they choose the same points. The one exception is a near tie
between bfloat16 features, where a matrix product fixes no order for its sums.
Nothing here reads a value back to the host, so a CUDA graph can record it.
"""

import torch
from torch import Tensor

from ssl3d.geometry.chunks import chunks
from ssl3d.geometry.precision import by_products

DISTANCES_LIMIT = 2**22
"""The distances that are held at a time. With their sorting they take under 256 MiB."""


def farthest(points: Tensor, chosen: Tensor) -> None:
    """Fill `chosen` (B, k) with the farthest point sample of `points` (B, N, 3)."""
    nearest = torch.full_like(points[..., 0], torch.inf)
    last = torch.zeros_like(chosen[:, :1])
    for column in chosen.split(1, dim=1):
        column.copy_(last)
        x, y, z = (points - points.gather(1, last.unsqueeze(2).expand(-1, -1, 3))).square().unbind(2)
        # `fmin` ignores NaN. A chosen point gets -1, so that none is taken twice, even among duplicates.
        nearest = nearest.fmin(x + y + z).scatter_(1, last, -1.0)
        last = nearest.argmax(1, keepdim=True)


def nearest(queries: Tensor, points: Tensor, floor: float, index: Tensor, distances: Tensor) -> None:
    """Fill `index` and `distances` (B, Q, k) from `queries` (B, Q, D) and `points` (B, N, D)."""
    k = index.shape[2]
    measure = _measure_products if points.is_cuda and by_products(points) else _measure_differences
    for clouds, rows in chunks(queries, points, DISTANCES_LIMIT):
        with torch.autocast(points.device.type, enabled=False):
            squares = measure(queries[clouds, rows].to(distances.dtype), points[clouds].to(distances.dtype))
        ordered = squares.nan_to_num_(torch.inf, torch.inf).clamp_(min=floor).sort(stable=True)
        index[clouds, rows].copy_(ordered.indices[..., :k])
        distances[clouds, rows].copy_(ordered.values[..., :k])


def _measure_differences(queries: Tensor, points: Tensor) -> Tensor:
    """Return the squared distances (B, Q, N) as sums of squared differences."""
    squares = queries.new_zeros((*queries.shape[:2], points.shape[1]))
    for query, point in zip(queries.unbind(2), points.unbind(2), strict=True):
        # A float32 square is exact in float64, so the sum rounds like the kernels' fused multiply-add.
        gap = (query.unsqueeze(2) - point.unsqueeze(1)).double()
        squares.addcmul_(gap, gap)
    return squares


def _measure_products(queries: Tensor, points: Tensor) -> Tensor:
    """Return the squared distances (B, Q, N) as |q|² + |p|² - 2 q·p."""
    norms = queries.square().sum(2).unsqueeze(2) + points.square().sum(2).unsqueeze(1)
    return norms.baddbmm_(queries, points.mT, alpha=-2)
