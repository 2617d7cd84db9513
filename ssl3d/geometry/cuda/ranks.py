"""Distances as integers, for the kernels that compare them."""

import triton
import triton.language as tl


@triton.jit
def rank(distance: tl.tensor) -> tl.tensor:
    """Return integers that sort as the distances do, with NaN as infinity. A warp reduces them faster."""
    distance = tl.where(distance == distance, distance, float("inf"))
    return distance.to(tl.int64 if distance.dtype == tl.float64 else tl.int32, bitcast=True)
