"""The two searches of `geometry.operators` in standard ONNX operators, with the same rules for ties.

onnxscript turns these functions into graphs, and each `for` into one Loop node.
"""

# mypy: ignore-errors

import torch
from onnxscript import FLOAT, INT64, script
from onnxscript import opset18 as op

OPSET = 18
_QUERIES_AT_ONCE = 128
"""The number of queries in a block, whose distances then mostly stay in the processor's cache."""
_MOST_BLOCKS = 256
"""The limit on blocks. Each copies the answers so far, so many would make the time quadratic."""


@script()
def _farthest(points: FLOAT, k: int) -> INT64:
    planes = op.Transpose(points, perm=[0, 2, 1])
    clouds = op.Shape(points, end=1)
    last = op.Expand(op.Constant(value_int=0), op.Concat(clouds, [1], axis=0))
    taken = op.Expand(op.Constant(value_float=-1.0), op.Shape(last))
    nearest = op.Expand(op.Constant(value_float=3e38), op.Shape(points, end=2))
    chosen = op.Expand(last, op.Concat(clouds, op.Reshape(k, [1]), axis=0))
    steps = op.Constant(value_int=k)
    for step in range(steps):
        chosen = op.ScatterElements(chosen, op.Expand(step, op.Shape(last)), last, axis=1)
        gaps = planes - op.Unsqueeze(op.GatherND(points, last, batch_dims=1), [2])
        nearest = op.Min(nearest, op.ReduceSum(gaps * gaps, [1], keepdims=0))
        nearest = op.ScatterElements(nearest, last, taken, axis=1)
        last = op.ArgMax(nearest, axis=1)
    return chosen


@script()
def _nearest(queries: FLOAT, points: FLOAT, k: int, floor: float) -> tuple[INT64, FLOAT]:
    columns = op.Transpose(queries, perm=[0, 2, 1])
    planes = op.Transpose(points, perm=[0, 2, 1])
    count = op.Reshape(k, [1])
    none = op.Concat(op.Shape(points, end=1), [0], count, axis=0)
    index = op.Expand(op.Constant(value_int=0), none)
    distances = op.Expand(op.Constant(value_float=0.0), none)
    total = op.Gather(op.Shape(queries), 1)
    size = op.Max(total / _MOST_BLOCKS, _QUERIES_AT_ONCE)
    blocks = (total + size - 1) / size
    for block in range(blocks):
        start = op.Reshape(block * size, [1])
        some = op.Transpose(op.Slice(columns, start, start + size, [2]), perm=[0, 2, 1])
        if op.Gather(op.Shape(planes), 1) <= 3:
            gaps = op.Unsqueeze(planes, [1]) - op.Unsqueeze(some, [3])
            squares = op.ReduceSum(gaps * gaps, [2], keepdims=0)
        else:
            # Features are compared by a product. Centring keeps it from losing their digits.
            middle = op.ReduceMean(planes, [2])
            theirs = planes - middle
            own = some - op.Transpose(middle, perm=[0, 2, 1])
            lengths = op.ReduceSum(own * own, [2]) + op.ReduceSum(theirs * theirs, [1])
            squares = lengths + op.MatMul(own * -2.0, theirs)
        found, rows = op.TopK(op.Max(squares, floor), count, axis=2, largest=0)
        index = op.Concat(index, rows, axis=1)
        distances = op.Concat(distances, found, axis=1)
    return index, distances


TRANSLATIONS = {torch.ops.ssl3d.farthest.default: _farthest, torch.ops.ssl3d.nearest.default: _nearest}
