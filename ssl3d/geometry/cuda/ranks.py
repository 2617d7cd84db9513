import triton
import triton.language as tl


@triton.jit
def rank(distance: tl.tensor) -> tl.tensor:
    """Integers that sort as the distances do, with NaN as infinity. A warp reduces integers faster."""
    distance = tl.where(distance == distance, distance, float("inf"))
    return distance.to(tl.int64 if distance.dtype == tl.float64 else tl.int32, bitcast=True)
