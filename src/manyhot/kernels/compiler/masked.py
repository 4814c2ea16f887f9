"""Vector reads that touch only the lanes of a mask. The other lanes read as zero."""

from typing import Any

from llvmlite import ir

from manyhot.kernels.compiler.emitting import call, repeat, suffix
from manyhot.kernels.compiler.simd import Vector, address, instruction

_ALIGNMENT = ir.IntType(32)(1)


@instruction
def masked_load(_: Any, array: Any, index: Any, mask: Any) -> Any:
    """Neighbouring elements, from flat position `index` on."""
    kind = Vector(array.dtype, mask.lanes)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = context.get_value_type(kind)
        pointer = address(context, builder, signature, values, vector)
        name = f"llvm.masked.load.{suffix(vector)}.p0"
        return call(builder, name, vector, pointer, _ALIGNMENT, values[2], vector(None))

    return kind(array, index, mask), emit


@instruction
def gather(_: Any, array: Any, indices: Any, mask: Any) -> Any:
    """The elements at a vector of flat positions."""
    kind = Vector(array.dtype, mask.lanes)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        vector = context.get_value_type(kind)
        start = context.make_array(array)(context, builder, values[0]).data
        # llvmlite cannot spell an address with a vector of indices, so the sums are made by hand.
        integers = ir.VectorType(ir.IntType(64), mask.lanes)
        size = context.get_abi_sizeof(vector.element)
        distances = builder.mul(builder.sext(values[1], integers), integers([size] * mask.lanes))
        starts = repeat(builder, builder.ptrtoint(start, integers.element), mask.lanes)
        pointers = builder.inttoptr(
            builder.add(starts, distances), ir.VectorType(start.type, mask.lanes)
        )
        name = f"llvm.masked.gather.{suffix(vector)}.v{mask.lanes}p0"
        return call(builder, name, vector, pointers, _ALIGNMENT, values[2], vector(None))

    return kind(array, indices, mask), emit
