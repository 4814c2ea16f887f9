"""Vectors to and from arrays, at the end of a row or at scattered places.

Positions count elements from the array's start in memory. Only the first `count` lanes touch
memory, and `count` may exceed the lanes. A read has the type of its `fill`, whose values stand
in the other lanes; so a helper learns its lanes from an argument. `storage_types` converts.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from manyhot.kernels.compiler.emitting import Value, call, prefetch_at, repeat, suffix
from manyhot.kernels.compiler.jit import inline
from manyhot.kernels.compiler.simd import address, instruction, prefetch
from manyhot.kernels.compiler.storage_types import narrow, widen

LINE_BYTES = 64
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


def lanes_for(width: int, most: int) -> int:
    """The least power of two that covers `width`, or `most`."""
    return min(1 << max(width - 1, 0).bit_length(), most)


class _Access:
    """The parts of a call `(array, place, count, vector)`."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.builder = builder
        self.stored, self.real = signature.args[0].dtype, signature.args[3].dtype
        self.lanes = signature.args[3].lanes
        self.vector = Value(builder, values[3])
        self.kind = ir.VectorType(context.get_data_type(self.stored), self.lanes)

        count = context.cast(builder, values[2], signature.args[2], types.int64)
        self.is_whole = builder.icmp_signed(">=", count, _INT64(self.lanes))
        count = builder.trunc(builder.select(self.is_whole, _INT64(self.lanes), count), _INT32)
        numbers = ir.VectorType(_INT32, self.lanes)(list(range(self.lanes)))
        self.mask = builder.icmp_signed("<", numbers, repeat(builder, count, self.lanes))

        if isinstance(values[1].type, ir.VectorType):
            data = context.make_array(signature.args[0])(context, builder, values[0]).data
            start = repeat(builder, builder.ptrtoint(data, _INT64), self.lanes)
            places = Value(builder, values[1]) * (self.stored.bitwidth // 8) + Value(builder, start)
            self.pointer = builder.inttoptr(places.llvm, ir.VectorType(data.type, self.lanes))
            self.overload = f"{suffix(self.kind)}.v{self.lanes}p0"
        else:
            self.pointer = address(context, builder, signature, values, self.kind)
            self.overload = f"{suffix(self.kind)}.p0"

    def widened(self, loaded: Any) -> Value:
        return widen(Value(self.builder, loaded), self.stored, self.real)

    def narrowed(self) -> Any:
        return narrow(self.vector, self.real, self.stored).llvm

    def masked_read(self, verb: str) -> Any:
        arguments = self.pointer, _INT32(1), self.mask, self.kind(None)
        loaded = call(self.builder, f"llvm.masked.{verb}.{self.overload}", self.kind, *arguments)
        return self.vector.replace(Value(self.builder, self.mask), self.widened(loaded)).llvm

    def masked_write(self, verb: str, stored: Any) -> None:
        arguments = stored, self.pointer, _INT32(1), self.mask
        call(self.builder, f"llvm.masked.{verb}.{self.overload}", ir.VoidType(), *arguments)


@instruction
def read(_: Any, array: Any, index: Any, count: Any, fill: Any) -> Any:
    """Neighbouring elements, from `index` on."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        access = _Access(context, builder, signature, values)
        result = cgutils.alloca_once(builder, values[3].type)
        # Masks are slow on hosts without AVX-512, so whole vectors go without.
        with builder.if_else(access.is_whole) as (whole, part):
            with whole:
                builder.store(access.widened(builder.load(access.pointer, align=1)).llvm, result)
            with part:
                builder.store(access.masked_read("load"), result)
        return builder.load(result)

    return fill(array, index, count, fill), emit


@instruction
def write(_: Any, array: Any, index: Any, count: Any, vector: Any) -> Any:
    """Neighbouring elements, from `index` on."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        access = _Access(context, builder, signature, values)
        stored = access.narrowed()
        with builder.if_else(access.is_whole) as (whole, part):
            with whole:
                builder.store(stored, access.pointer, align=1)
            with part:
                access.masked_write("store", stored)

    return types.void(array, index, count, vector), emit


@instruction
def gather(_: Any, array: Any, positions: Any, count: Any, fill: Any) -> Any:
    """`positions` is a vector of 64-bit integers."""
    return fill(array, positions, count, fill), lambda *site: _Access(*site).masked_read("gather")


@instruction
def scatter(_: Any, array: Any, positions: Any, count: Any, vector: Any) -> Any:
    def emit(*site: Any) -> None:
        access = _Access(*site)
        access.masked_write("scatter", access.narrowed())

    return types.void(array, positions, count, vector), emit


@instruction
def add_at(_: Any, array: Any, positions: Any, vector: Any) -> Any:
    """Add every lane to its element in turn, so positions may repeat."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        data = context.make_array(array)(context, builder, values[0]).data
        for lane in map(_INT32, range(vector.lanes)):
            pointer = builder.gep(data, [builder.extract_element(values[1], lane)])
            term = builder.extract_element(values[2], lane)
            builder.store(builder.fadd(builder.load(pointer), term), pointer)

    return types.void(array, positions, vector), emit


@instruction
def prefetch_each(_: Any, array: Any, positions: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        data = context.make_array(array)(context, builder, values[0]).data
        for lane in map(_INT32, range(positions.lanes)):
            prefetch_at(builder, builder.gep(data, [builder.extract_element(values[1], lane)]))

    return types.void(array, positions), emit


@instruction
def _per_line(_: Any, array: Any) -> Any:
    """The elements in a cache line, as a constant, so that a loop by it unrolls."""
    count = LINE_BYTES * 8 // array.dtype.bitwidth
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, count)


@inline
def prefetch_span(array: Any, start: int, count: int) -> None:
    """Prefetch `count` neighbouring elements."""
    for i in range(0, count, _per_line(array)):
        prefetch(array, start + i)
    # A span that starts within a line ends in one more.
    prefetch(array, start + count - 1)


@instruction
def read_one(_: Any, array: Any, index: Any, model: Any) -> Any:
    """One element, as a number of the type of `model`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = address(context, builder, signature, values, context.get_data_type(array.dtype))
        return widen(Value(builder, builder.load(pointer, align=1)), array.dtype, model).llvm

    return model(array, index, model), emit


@instruction
def write_one(_: Any, array: Any, index: Any, number: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        stored = narrow(Value(builder, values[2]), number, array.dtype).llvm
        builder.store(stored, address(context, builder, signature, values, stored.type), align=1)

    return types.void(array, index, number), emit
