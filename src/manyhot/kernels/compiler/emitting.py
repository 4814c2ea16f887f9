"""Write LLVM code as arithmetic, for instructions that work on a number's bits."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

_INT32 = ir.IntType(32)
_FLOATS = {16: ir.HalfType(), 32: ir.FloatType(), 64: ir.DoubleType()}


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    prototype = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), arguments)


def suffix(kind: Any) -> str:
    """How the name of an LLVM intrinsic spells the type `kind`."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{suffix(kind.element)}"
    return str(kind.intrinsic_name)


def repeat(builder: Any, value: Any, lanes: int) -> Any:
    """A vector with `value` in every lane."""
    blank = ir.VectorType(value.type, lanes)(None)
    first = builder.insert_element(blank, value, _INT32(0))
    return builder.shuffle_vector(first, blank, ir.VectorType(_INT32, lanes)(None))


def prefetch_at(builder: Any, pointer: Any) -> None:
    to_read, into_every_cache, as_data = _INT32(0), _INT32(3), _INT32(1)
    byte = builder.bitcast(pointer, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), byte, to_read, into_every_cache, as_data)


def _arithmetic(on_floats: str, on_integers: str) -> Callable[..., "Value"]:
    def method(self: "Value", other: Any) -> "Value":
        emit = getattr(self.builder, on_floats if self.is_float else on_integers)
        return Value(self.builder, emit(self.llvm, self.beside(other).llvm))

    return method


class Value:
    """An LLVM number or vector. Operators emit instructions, and take Python numbers too."""

    def __init__(self, builder: Any, llvm: Any) -> None:
        self.builder = builder
        self.llvm = llvm
        element = getattr(llvm.type, "element", llvm.type)
        self.is_float = not isinstance(element, ir.IntType)
        self.width = int(suffix(element)[1:])

    def beside(self, other: Any) -> "Value":
        """`other` as a value of this type."""
        if isinstance(other, Value):
            return other
        kind = self.llvm.type
        constant = [other] * kind.count if isinstance(kind, ir.VectorType) else other
        return Value(self.builder, kind(constant))

    def cast(self, instruction: str, width: int, *, to_float: bool = False) -> "Value":
        kind = _FLOATS[width] if to_float else ir.IntType(width)
        if isinstance(self.llvm.type, ir.VectorType):
            kind = ir.VectorType(kind, self.llvm.type.count)
        return Value(self.builder, getattr(self.builder, instruction)(self.llvm, kind))

    def reinterpret(self) -> "Value":
        """A float's bits as an integer, or the reverse."""
        return self.cast("bitcast", self.width, to_float=not self.is_float)

    def compare(self, symbol: str, other: Any) -> "Value":
        """Integers compare as signed, and NaN fails every comparison."""
        emit = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return Value(self.builder, emit(symbol, self.llvm, self.beside(other).llvm))

    def replace(self, condition: "Value", other: Any) -> "Value":
        """`other` where `condition` holds, and this elsewhere."""
        chosen = self.builder.select(condition.llvm, self.beside(other).llvm, self.llvm)
        return Value(self.builder, chosen)

    def multiply_add(self, factor: Any, term: Any) -> "Value":
        kind = self.llvm.type
        operands = self.llvm, self.beside(factor).llvm, self.beside(term).llvm
        name = f"llvm.fmuladd.{suffix(kind)}"
        return Value(self.builder, call(self.builder, name, kind, *operands))

    __add__, __sub__ = _arithmetic("fadd", "add"), _arithmetic("fsub", "sub")
    __mul__, __truediv__ = _arithmetic("fmul", "mul"), _arithmetic("fdiv", "")
    __and__, __or__ = _arithmetic("", "and_"), _arithmetic("", "or_")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "lshr")
    signed_shift = _arithmetic("", "ashr")
