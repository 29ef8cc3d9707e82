"""A weighted sum of scattered vectors, for Numba.

It is spelled in LLVM's vector type because Numba would store the running sums after each term, at half the speed.
LLVM fits the vectors to the processor's registers.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16  # float32 numbers in a piece
PIECES = 5  # summed side by side: enough to hide an addition's latency, and few enough for AVX2's registers
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_FUSED = ("contract",)
_intrinsic: Any = intrinsic  # its own annotation would have callers pass `typing`


@_intrinsic
def add_pieces(
    typing: Any, target: Any, at: Any, in_target: Any, source: Any, in_source: Any, first: Any,
    starts: Any, factors: Any, begin: Any, end: Any,
) -> Any:  # fmt: skip
    """For the PIECES pieces p from `first` on, without any check of bounds:

    target[at + in_target[p]:][:LANES] += Σ factors[k] × source[starts[k] + in_source[p]:][:LANES],  begin ≤ k < end
    """

    def emit(context: Any, code: Any, signature: Any, arguments: Any) -> None:
        target, at, in_target, source, in_source, first, starts, factors, begin, end = (
            context.make_array(kind)(context, code, value).data
            if isinstance(kind, types.Array)
            else context.cast(code, value, kind, types.int64)
            for kind, value in zip(signature.args, arguments, strict=True)
        )

        def item(array: Any, index: Any) -> Any:
            return code.load(code.gep(array, [index]))

        def vector_at(array: Any, start: Any, offset: Any) -> Any:
            return code.bitcast(code.gep(array, [code.add(start, offset)]), _VECTOR.as_pointer())

        pieces = [code.add(first, first.type(step)) for step in range(PIECES)]
        offsets = [item(in_source, piece) for piece in pieces]
        sums = [cgutils.alloca_once_value(code, _VECTOR(None)) for _ in pieces]
        with cgutils.for_range(code, end, start=begin) as loop:
            factor = code.insert_element(_VECTOR(None), item(factors, loop.index), ir.IntType(32)(0))
            factor = code.shuffle_vector(factor, factor, ir.VectorType(ir.IntType(32), LANES)(None))
            start = item(starts, loop.index)
            for total, offset in zip(sums, offsets, strict=True):
                term = code.fmul(factor, code.load(vector_at(source, start, offset), align=4), flags=_FUSED)
                code.store(code.fadd(code.load(total), term, flags=_FUSED), total)
        for total, piece in zip(sums, pieces, strict=True):
            place = vector_at(target, at, item(in_target, piece))
            code.store(code.fadd(code.load(place, align=4), code.load(total)), place, align=4)

    return types.void(target, at, in_target, source, in_source, first, starts, factors, begin, end), emit
