"""Short vectors as values in kernels.

LLVM leaves a loop of eight or sixteen steps scalar, so kernels state their vectors outright.
A vector may have any constant number of lanes; LLVM splits it to suit the host. Arithmetic and
comparisons work as on numbers, and a number beside a vector takes the vector's type. The
functions here accept plain numbers too, so one printed rule serves both.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from manyhot.kernels.compiler.emitting import call, prefetch_at, repeat, suffix

_INT32 = ir.IntType(32)


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        super().__init__(f"Vector({dtype}, {lanes})")


def _model(manager: Any, vector: Vector) -> Any:
    element = manager.lookup(vector.dtype).get_value_type()
    return models.PrimitiveModel(manager, vector, ir.VectorType(element, vector.lanes))


register_model(Vector)(_model)


def instruction(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Declare a function of kernels by its typing rule, which returns a signature and emitter."""
    declared: Callable[..., Any] = intrinsic(prefer_literal=True)(definition)
    return declared


def _element(kind: Any) -> Any:
    return kind.dtype if isinstance(kind, Vector) else types.unliteral(kind)


def _common(*kinds: Any) -> Any:
    """The first vector among `kinds`, else the first type."""
    return next((kind for kind in kinds if isinstance(kind, Vector)), types.unliteral(kinds[0]))


def _coerce(context: Any, builder: Any, value: Any, source: Any, target: Any) -> Any:
    if isinstance(source, Vector):
        return value
    value = context.cast(builder, value, source, _element(target))
    return repeat(builder, value, target.lanes) if isinstance(target, Vector) else value


def _define_operator(function: Any, on_floats: str, on_integers: str) -> None:
    """Each operation is the name of an IRBuilder method, or the symbol of a comparison."""
    compares = on_floats[:1] in ("<", ">", "=", "!")

    def result_type(left: Any, right: Any) -> Any:
        kind = _common(left, right)
        fits = all(x == kind or isinstance(x, types.Number | types.Boolean) for x in (left, right))
        if not isinstance(kind, Vector) or not fits:
            return None
        return Vector(types.boolean, kind.lanes) if compares else kind

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = _common(*signature.args)
        pairs = zip(values, signature.args, strict=True)
        left, right = (_coerce(context, builder, value, source, kind) for value, source in pairs)
        is_float = isinstance(kind.dtype, types.Float)
        if not compares:
            return getattr(builder, on_floats if is_float else on_integers)(left, right)
        if not is_float:
            signed = getattr(kind.dtype, "signed", False)
            return (builder.icmp_signed if signed else builder.icmp_unsigned)(
                on_floats, left, right
            )
        # As in NumPy, NaN differs from everything and is otherwise in no order.
        compare = builder.fcmp_unordered if on_floats == "!=" else builder.fcmp_ordered
        return compare(on_floats, left, right)

    type_callable(function)(lambda _: result_type)
    for number in (types.Number, types.Boolean):
        lower_builtin(function, Vector, number)(emit)
        lower_builtin(function, number, Vector)(emit)
    lower_builtin(function, Vector, Vector)(emit)


for _operator in (
    (operator.add, "fadd", "add"),
    (operator.iadd, "fadd", "add"),
    (operator.sub, "fsub", "sub"),
    (operator.mul, "fmul", "mul"),
    (operator.truediv, "fdiv", ""),
    (operator.and_, "", "and_"),
    (operator.or_, "", "or_"),
    (operator.xor, "", "xor"),
    (operator.rshift, "", "lshr"),
    (operator.lt, "<", "<"),
    (operator.le, "<=", "<="),
    (operator.gt, ">", ">"),
    (operator.ge, ">=", ">="),
    (operator.eq, "==", "=="),
    (operator.ne, "!=", "!="),
):
    _define_operator(*_operator)


def _float_function(name: str, *kinds: Any) -> Any:
    kind = _common(*kinds)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pairs = zip(values, kinds, strict=True)
        arguments = [_coerce(context, builder, value, source, kind) for value, source in pairs]
        result = arguments[0].type
        return call(builder, f"llvm.{name}.{suffix(result)}", result, *arguments)

    return kind(*kinds), emit


@instruction
def sqrt(_: Any, x: Any) -> Any:
    return _float_function("sqrt", x)


@instruction
def absolute(_: Any, x: Any) -> Any:
    return _float_function("fabs", x)


@instruction
def power(_: Any, x: Any, y: Any) -> Any:
    return _float_function("pow", x, y)


@instruction
def multiply_add(_: Any, x: Any, y: Any, term: Any) -> Any:
    """`x * y + term`, rounded once where the host can."""
    return _float_function("fmuladd", x, y, term)


@instruction
def where(_: Any, condition: Any, chosen: Any, other: Any) -> Any:
    """Select without a branch."""
    kind = _common(chosen, other)
    if isinstance(condition, Vector):
        kind = Vector(_element(kind), condition.lanes)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.select(
            values[0],
            _coerce(context, builder, values[1], chosen, kind),
            _coerce(context, builder, values[2], other, kind),
        )

    return kind(condition, chosen, other), emit


def _pick(builder: Any, vector: Any, lanes: list[int]) -> Any:
    """The lane after the last reads as zero."""
    mask = ir.VectorType(_INT32, len(lanes))(lanes)
    return builder.shuffle_vector(vector, vector.type(None), mask)


def _fold(builder: Any, vector: Any, groups: int, combine: Callable[[Any, Any], Any]) -> Any:
    """Combine the two halves of each group of neighbouring lanes, until one lane is left of it."""
    size = vector.type.count // groups
    while size > 1:
        half = (size + 1) // 2
        places = [(group * size, lane) for group in range(groups) for lane in range(half)]
        lower = [first + lane for first, lane in places]
        upper = [at + half + i if half + i < size else groups * size for at, i in places]
        vector, size = combine(_pick(builder, vector, lower), _pick(builder, vector, upper)), half
    return vector


@instruction
def lane_sum(_: Any, x: Any) -> Any:
    """Add the lanes of a float vector by halves, in an order that is the same on every host."""
    if not isinstance(x, Vector):
        return x(x), lambda context, builder, _, values: values[0]

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.extract_element(_fold(builder, values[0], 1, builder.fadd), _INT32(0))

    return x.dtype(x), emit


@instruction
def lane_max(_: Any, x: Any) -> Any:
    """The largest lane, of a power of two. A NaN may or may not come through."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        def larger(left: Any, right: Any) -> Any:
            return builder.select(builder.fcmp_ordered(">", left, right), left, right)

        return builder.extract_element(_fold(builder, values[0], 1, larger), _INT32(0))

    return x.dtype(x), emit


@instruction
def group_sums(_: Any, x: Any, model: Any) -> Any:
    """Add neighbouring lanes of `x`, down to the lanes of `model`."""
    return model(x, model), lambda _, builder, __, v: _fold(
        builder, v[0], model.lanes, builder.fadd
    )


@instruction
def spread(_: Any, x: Any, model: Any) -> Any:
    """Repeat each lane of `x`, up to the lanes of `model`."""
    lanes = [lane * x.lanes // model.lanes for lane in range(model.lanes)]
    return model(x, model), lambda _, builder, __, v: _pick(builder, v[0], lanes)


@instruction
def tile(_: Any, x: Any, model: Any) -> Any:
    """Repeat all of `x`, up to the lanes of `model`."""
    lanes = [lane % x.lanes for lane in range(model.lanes)]
    return model(x, model), lambda _, builder, __, v: _pick(builder, v[0], lanes)


@instruction
def tile_sums(_: Any, x: Any, model: Any) -> Any:
    """Add the pieces of `x` that have the lanes of `model`, in the order of `lane_sum`."""
    by_lane = sorted(range(x.lanes), key=lambda lane: lane % model.lanes)
    return model(x, model), lambda _, builder, __, v: _fold(
        builder, _pick(builder, v[0], by_lane), model.lanes, builder.fadd
    )


@instruction
def lane_numbers(_: Any, model: Any) -> Any:
    """0, 1, 2 and so on, in the type of `model`."""
    numbers = [model.dtype.cast_python_value(lane).item() for lane in range(model.lanes)]
    return model(model), lambda _, __, ___, values: values[0].type(numbers)


@instruction
def negate_by_bits(_: Any, x: Any, bits: Any) -> Any:
    """Negate lane i of `x` where bit i of the integer `bits` is set."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        low_bits = builder.trunc(values[1], ir.IntType(x.lanes))
        condition = builder.bitcast(low_bits, ir.VectorType(ir.IntType(1), x.lanes))
        return builder.select(condition, builder.fneg(values[0]), values[0])

    return x(x, bits), emit


@instruction
def lane_count(_: Any, x: Any) -> Any:
    """How many lanes `x` has; a number has one."""
    return types.intp(x), lambda *_: cgutils.intp_t(getattr(x, "lanes", 1))


@instruction
def like(_: Any, model: Any, x: Any) -> Any:
    """`x` in the type of `model`: a number fills a vector, and a vector of one lane is a number."""
    if isinstance(x, Vector) and not isinstance(model, Vector):
        if x.lanes != 1:
            return None
        return x.dtype(model, x), lambda _, builder, __, v: builder.extract_element(v[1], _INT32(0))
    return model(model, x), lambda context, builder, _, v: _coerce(context, builder, v[1], x, model)


@instruction
def splat(_: Any, x: Any, lanes: Any) -> Any:
    """A vector with the number `x` in every lane."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    kind = Vector(_element(x), lanes.literal_value)
    return kind(x, lanes), lambda context, builder, _, v: _coerce(context, builder, v[0], x, kind)


@instruction
def bitmask(_: Any, condition: Any) -> Any:
    """A uint64 whose bit i is lane i of `condition`."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.zext(builder.bitcast(values[0], ir.IntType(condition.lanes)), ir.IntType(64))

    return types.uint64(condition), emit


@instruction
def lowest_bit(_: Any, bits: Any) -> Any:
    """The place of the lowest set bit of a uint64 that has one."""
    return types.int64(bits), lambda _c, builder, _s, v: builder.cttz(v[0], ir.IntType(1)(1))


@instruction
def highest_bit(_: Any, bits: Any) -> Any:
    """The place of the highest set bit of a uint64 that has one."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.sub(values[0].type(63), builder.ctlz(values[0], ir.IntType(1)(1)))

    return types.int64(bits), emit


@instruction
def bit_count(_: Any, bits: Any) -> Any:
    """How many bits of a uint64 are set."""
    return types.int64(bits), lambda _c, builder, _s, v: builder.ctpop(v[0])


def address(context: Any, builder: Any, signature: Any, values: Any, pointee: Any) -> Any:
    """Point at element `values[1]`, counted from the start in memory, of the array `values[0]`."""
    array = context.make_array(signature.args[0])(context, builder, values[0])
    index = context.cast(builder, values[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(array.data, [index]), pointee.as_pointer())


@instruction
def load(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Read `lanes` neighbouring elements, from flat position `index` on."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    kind = Vector(array.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = context.get_value_type(kind)
        return builder.load(address(context, builder, signature, values, vector), align=1)

    return kind(array, index, lanes), emit


@instruction
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write a vector, from flat position `index` on."""
    if not isinstance(vector, Vector) or vector.dtype != array.dtype:
        return None

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = address(context, builder, signature, values, values[2].type)
        builder.store(values[2], pointer, align=1)

    return types.void(array, index, vector), emit


@instruction
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Ask for the cache line at flat position `index`, which may lie outside the array."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        prefetch_at(builder, address(context, builder, signature, values, ir.IntType(8)))

    return types.void(array, index), emit
