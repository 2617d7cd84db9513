"""The two operations that numba cannot vectorise from plain Python, written as LLVM instructions."""

from typing import Any

from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils

intrinsic: Any = extending.intrinsic  # its type stubs make callers pass the typing context

ROWS, LANES = (8, 32) if binding.get_host_cpu_features().get("avx512f") else (4, 16)
"""The queries and points of a tile, whose sums fill half of the vector registers."""


@intrinsic
def rank(_: Any, distance: Any) -> Any:
    """Return a distance's bits without the sign, which sort as the distances do, with NaN last."""
    width = distance.bitwidth

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        integer = ir.IntType(width)
        return builder.and_(builder.bitcast(arguments[0], integer), integer(2 ** (width - 1) - 1))

    return types.Integer.from_bitwidth(width)(distance), generate


@intrinsic
def fill_tile(_: Any, distances: Any, queries: Any, tiles: Any, tile: Any) -> Any:
    """Write the squared distances from `queries` (ROWS, D) to the points in `tiles[tile]` (D, LANES).

    They go to that tile's columns of `distances` (ROWS, N). The sums stay in registers, which makes exact
    differences about as fast as the matrix product that would lose digits to cancellation.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kinds = signature.args
        arrays = [context.make_array(kinds[i])(context, builder, arguments[i]) for i in range(3)]
        vector = ir.VectorType(context.get_value_type(distances.dtype), LANES)
        index, lanes = cgutils.intp_t, ir.VectorType(cgutils.int32_t, LANES)

        def address(array: int, *place: Any) -> Any:
            return cgutils.get_item_pointer(context, builder, kinds[array], arrays[array], place)

        def vector_at(array: int, *place: Any) -> Any:
            return builder.bitcast(address(array, *place), vector.as_pointer())

        sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in range(ROWS)]
        with cgutils.for_range(builder, builder.extract_value(arrays[1].shape, 1)) as axis:
            points = builder.load(vector_at(2, arguments[3], axis.index, index(0)), align=1)
            for row, total in enumerate(sums):
                query = builder.load(address(1, index(row), axis.index))
                query = builder.insert_element(vector(None), query, index(0))
                gap = builder.fsub(points, builder.shuffle_vector(query, query, lanes(None)))
                square = builder.fmul(gap, gap, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), square, flags=["contract"]), total)
        column = builder.mul(arguments[3], index(LANES))
        for row, total in enumerate(sums):
            builder.store(builder.load(total), vector_at(0, index(row), column), align=1)
        return context.get_dummy_value()

    return types.void(distances, queries, tiles, types.intp), generate
