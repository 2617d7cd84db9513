"""Exact nearest neighbours in any dimension: one kernel measures a block of distances, another selects."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ssl3d.geometry.chunks import chunks
from ssl3d.geometry.cuda.ranks import rank
from ssl3d.geometry.precision import by_products

DISTANCES_LIMIT = 2**25
"""The number of distances that are held at a time, which take 128 MiB."""


def nearest(queries: Tensor, points: Tensor, floor: float, index: Tensor, distances: Tensor) -> None:
    """Fill `index` and `distances` (B, Q, k) from contiguous `queries` (B, Q, D) and `points` (B, N, D)."""
    integer = torch.int64 if distances.dtype == torch.float64 else torch.int32
    floor_rank = int(torch.tensor(floor, dtype=distances.dtype, device="cpu").view(integer))
    on_tensor_cores = by_products(points)
    if not on_tensor_cores:
        # Axis by axis, neighbouring threads then read neighbouring addresses.
        queries, points = (cloud.to(distances.dtype).mT.contiguous().mT for cloud in (queries, points))
    with torch.cuda.device_of(points):
        for clouds, rows in chunks(queries, points, DISTANCES_LIMIT):
            ranks = _measure(queries[clouds, rows], points[clouds], integer, on_tensor_cores)
            _select(ranks, floor_rank, index[clouds, rows], distances[clouds, rows].view(integer))


def _measure(queries: Tensor, points: Tensor, integer: torch.dtype, on_tensor_cores: bool) -> Tensor:
    (clouds, rows, width), count = queries.shape, points.shape[1]
    ranks = points.new_empty((clouds, rows, count), dtype=integer)
    # For differences, one warp's tile gives each thread 16 × 4 sums, so that loads do not limit it.
    down, across = (64, 64) if on_tensor_cores else (16, 128)
    grid = (clouds * triton.cdiv(rows, down) * triton.cdiv(count, across),)
    arguments = queries, points, ranks, rows, count, queries.stride(0)
    sizes = {"WIDTH": width, "DOWN": down, "ACROSS": across}
    if on_tensor_cores:
        measure_products[grid](*arguments, AXES=triton.next_power_of_2(width), **sizes)
    else:
        measure_differences[grid](*arguments, queries.stride(2), num_warps=1, **sizes)
    return ranks


def _select(ranks: Tensor, floor: int, index: Tensor, found: Tensor) -> None:
    clouds, rows, count = ranks.shape
    size = max(32, triton.next_power_of_2(int(count**0.5)))
    groups = triton.next_power_of_2(triton.cdiv(count, size))
    select[(clouds * rows,)](
        *(ranks, index, found, count, index.shape[2], floor),
        GROUPS=groups,
        SIZE=size,
        STRIPE=min(32, max(4, 2048 // groups)),
        GONE=torch.iinfo(ranks.dtype).max,
        num_warps=min(max(1, size // 256), 16),
    )


@triton.jit
def _tile(rows: tl.tensor, count: tl.tensor, DOWN: tl.constexpr, ACROSS: tl.constexpr) -> tuple:
    """Return the indices of this program's cloud, queries (DOWN) and points (ACROSS)."""
    program, across, down = tl.program_id(0), tl.cdiv(count, ACROSS), tl.cdiv(rows, DOWN)
    row = program // across % down * DOWN + tl.arange(0, DOWN)
    column = program % across * ACROSS + tl.arange(0, ACROSS)
    return (program // across // down).to(tl.int64), row, column


@triton.jit
def measure_differences(
    queries: tl.tensor,
    points: tl.tensor,
    ranks: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    cloud_stride: tl.tensor,
    axis_stride: tl.tensor,
    WIDTH: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """Store the ranks of the sums of squared differences, for clouds that are laid out axis by axis."""
    cloud, row, column = _tile(rows, count, DOWN, ACROSS)
    query = queries + cloud * cloud_stride + row
    point = points + cloud * count * WIDTH + column
    total = tl.zeros((DOWN, ACROSS), points.dtype.element_ty)
    for _ in tl.range(WIDTH, loop_unroll_factor=4):
        gap = tl.load(point, column < count, 0.0)[None, :] - tl.load(query, row < rows, 0.0)[:, None]
        total = tl.fma(gap, gap, total)
        query += axis_stride
        point += count
    row, column = row[:, None], column[None, :]
    tl.store(ranks + (cloud * rows + row) * count + column, rank(total), (row < rows) & (column < count))


@triton.jit
def measure_products(
    queries: tl.tensor,
    points: tl.tensor,
    ranks: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    cloud_stride: tl.tensor,
    WIDTH: tl.constexpr,
    AXES: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """Store the ranks of |q|² + |p|² - 2 q·p, for bfloat16 features, whose products are exact in float32.

    Only the sums round, at about 2⁻²² of the squared norms, where the features were rounded at 2⁻⁹.
    """
    cloud, row, column = _tile(rows, count, DOWN, ACROSS)
    row, column, axis = row[:, None], column[None, :], tl.arange(0, AXES)
    query = queries + cloud * cloud_stride + row.to(tl.int64) * WIDTH + axis[None, :]
    point = points + (cloud * count + column) * WIDTH + axis[:, None]
    q = tl.load(query, (row < rows) & (axis[None, :] < WIDTH), 0.0)
    p = tl.load(point, (column < count) & (axis[:, None] < WIDTH), 0.0)
    q32, p32 = q.to(tl.float32), p.to(tl.float32)
    total = tl.sum(q32 * q32, 1)[:, None] + tl.sum(p32 * p32, 0)[None, :] - 2 * tl.dot(q, p)
    total = tl.where(total <= 0, 0.0, total)
    tl.store(ranks + (cloud * rows + row) * count + column, rank(total), (row < rows) & (column < count))


@triton.jit
def _load_ranks(
    row: tl.tensor, i: tl.tensor, count: tl.tensor, floor: tl.tensor, GONE: tl.constexpr
) -> tl.tensor:
    return tl.maximum(tl.load(row + i, i < count, GONE), floor.to(row.dtype.element_ty))


@triton.jit(do_not_specialize=["k", "floor"])
def select(
    ranks: tl.tensor,
    index: tl.tensor,
    found: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    floor: tl.tensor,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    STRIPE: tl.constexpr,
    GONE: tl.constexpr,
) -> None:
    """Select the k smallest of a row of ranks, by a tournament between GROUPS runs of SIZE points.

    Registers hold each group's minimum, and a step reads only the winner's group again: √N work, not N.
    """
    program = tl.program_id(0).to(tl.int64)
    row = ranks + program * count
    group = tl.arange(0, GROUPS)
    minima = tl.full((GROUPS,), GONE, ranks.dtype.element_ty)
    for start in range(0, SIZE, STRIPE):
        stripe = group[:, None] * SIZE + start + tl.arange(0, STRIPE)[None, :]
        minima = tl.minimum(minima, tl.min(_load_ranks(row, stripe, count, floor, GONE), 1))
    previous = tl.full((), -1, ranks.dtype.element_ty)
    at = tl.zeros((), tl.int32)
    step = tl.zeros((), tl.int32)
    while step < k:
        best = tl.min(minima, 0)
        winner = tl.min(tl.where(minima == best, group, GROUPS), 0)
        i = winner * SIZE + tl.arange(0, SIZE)
        members = _load_ranks(row, i, count, floor, GONE)
        # Points leave in the order of (rank, index), so the last one tells which have left.
        at = tl.min(tl.where((members == best) & ((best > previous) | (i > at)), i, count), 0)
        left = (members < best) | ((members == best) & (i <= at))
        minima = tl.where(group == winner, tl.min(tl.where(left, GONE, members), 0), minima)
        tl.store(index + program * k + step, at)
        tl.store(found + program * k + step, best)
        previous = best
        step += 1
