"""Farthest point sampling, with one program for each cloud."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ssl3d.geometry.cuda.ranks import rank

BLOCK_LIMIT = 8192
"""The points that fit in one program's registers."""


def farthest(points: Tensor, chosen: Tensor) -> None:
    """Fill `chosen` (B, k) from contiguous `points` (B, N, 3)."""
    clouds, count, _ = points.shape
    block = min(max(32, triton.next_power_of_2(count)), BLOCK_LIMIT)
    # Without fused multiply-adds the distances, and so the samples, are the CPU's bit for bit.
    options = {"BLOCK": block, "num_warps": min(max(1, block // 256), 16), "enable_fp_fusion": False}
    with torch.cuda.device_of(points):
        if count <= block:
            sample_resident[(clouds,)](points, chosen, count, chosen.shape[1], **options)
        else:
            nearest = points.new_full((clouds, count), torch.inf)
            ranks = nearest.view(torch.int64 if points.dtype == torch.float64 else torch.int32)
            sample_streamed[(clouds,)](points, ranks, chosen, count, chosen.shape[1], **options)


@triton.jit
def _load(cloud: tl.tensor, i: tl.tensor, count: tl.tensor) -> tuple:
    point = cloud + 3 * tl.minimum(i, count - 1).to(tl.int64)
    return tl.load(point), tl.load(point + 1), tl.load(point + 2)


@triton.jit
def _rank_from(point: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    dx, dy, dz = x - tl.load(point), y - tl.load(point + 1), z - tl.load(point + 2)
    return rank(dx * dx + dy * dy + dz * dz)


@triton.jit(do_not_specialize=["count", "k"])
def sample_resident(
    points: tl.tensor, chosen: tl.tensor, count: tl.tensor, k: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Sample one cloud that fits in this program's registers."""
    program = tl.program_id(0).to(tl.int64)
    cloud = points + program * count * 3
    i = tl.arange(0, BLOCK)
    x, y, z = _load(cloud, i, count)
    # Chosen points and padding rank -1, so no point is taken twice, even among duplicates.
    nearest = tl.where(i < count, rank(tl.full((BLOCK,), float("inf"), x.dtype)), -1)
    last = tl.zeros((), tl.int32)
    step = tl.zeros((), tl.int32)
    while step < k:
        tl.store(chosen + program * k + step, last)
        nearest = tl.where(i == last, -1, tl.minimum(nearest, _rank_from(cloud + 3 * last, x, y, z)))
        last = tl.min(tl.where(nearest == tl.max(nearest, 0), i, BLOCK), 0)
        step += 1


@triton.jit(do_not_specialize=["count", "k"])
def sample_streamed(
    points: tl.tensor,
    ranks: tl.tensor,
    chosen: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Sample one cloud that is too large for the registers, keeping each point's rank in `ranks` (B, N)."""
    program = tl.program_id(0).to(tl.int64)
    cloud = points + program * count * 3
    last = tl.zeros((), tl.int32)
    step = tl.zeros((), tl.int32)
    while step < k:
        tl.store(chosen + program * k + step, last)
        peak = tl.full((), -1, ranks.dtype.element_ty)
        following = tl.zeros((), tl.int32)
        start = tl.zeros((), tl.int32)
        while start < count:
            i = start + tl.arange(0, BLOCK)
            x, y, z = _load(cloud, i, count)
            nearest = tl.load(ranks + program * count + i, i < count, -1)
            nearest = tl.where(
                i == last, -1, tl.minimum(nearest, _rank_from(cloud + 3 * last.to(tl.int64), x, y, z))
            )
            tl.store(ranks + program * count + i, nearest, i < count)
            top = tl.max(nearest, 0)
            following = tl.where(top > peak, tl.min(tl.where(nearest == top, i, count), 0), following)
            peak = tl.maximum(peak, top)
            start += BLOCK
        tl.debug_barrier()
        last = following
        step += 1
