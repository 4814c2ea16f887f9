"""Expression trees, built by running NumPy code on stand-ins for its arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, NoReturn

import numpy as np


@dataclass(frozen=True, eq=False)
class Node:
    """An `argument` or `constant` with its name or number in `value`, or an operation."""

    operation: str
    operands: tuple["Node", ...] = ()
    value: str | float | None = None


# Operations carry NumPy's names, and mean what they mean there.
ELEMENTWISE = frozenset(
    {"add", "subtract", "multiply", "divide", "power", "negative", "absolute", "sqrt", "exp", "log"}
    | {"sign", "minimum", "maximum", "where"}
    | {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
)
# These run along a row, the last axis, and leave one number for it.
REDUCTIONS = frozenset({"sum", "mean"})


def _method(operation: str, *, reflected: bool = False) -> Callable[..., "Traced"]:
    def method(*operands: Any) -> "Traced":
        return apply(operation, *(operands[::-1] if reflected else operands))

    return method


def _in_place(operation: str) -> Callable[..., "Traced"]:
    def method(self: "Traced", other: Any) -> "Traced":
        self[:] = apply(operation, self, other)
        return self

    return method


class Traced:
    """Stands for an array. `node` is its present value, which an assignment replaces."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def __setitem__(self, index: Any, value: Any) -> None:
        if index is not Ellipsis and index != slice(None):
            raise TypeError("a fused rule assigns to whole arrays, as in x[:] = ...")
        self.node = _as_node(value)

    def __bool__(self) -> NoReturn:
        raise TypeError("a fused rule cannot branch on its arguments' values; use where(...)")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            return NotImplemented
        return apply(ufunc.__name__, *inputs)

    def __array_function__(self, function: Any, _: Any, inputs: Any, options: Any) -> Any:
        if function is np.clip:
            return self.clip(*inputs[1:], **options)
        if function.__name__ in REDUCTIONS:
            return getattr(self, function.__name__)(*inputs[1:], **options)
        return NotImplemented if options else apply(function.__name__, *inputs)

    def clip(self, low: Any, high: Any) -> "Traced":
        return apply("minimum", apply("maximum", self, low), high)

    def sum(self, axis: int | None = None, *, keepdims: bool = False) -> "Traced":
        return self._reduce("sum", axis, keepdims)

    def mean(self, axis: int | None = None, *, keepdims: bool = False) -> "Traced":
        return self._reduce("mean", axis, keepdims)

    def _reduce(self, operation: str, axis: int | None, keepdims: bool) -> "Traced":
        if axis != -1 or not keepdims:
            raise TypeError(
                f"a fused rule reduces rows only: x.{operation}(axis=-1, keepdims=True)"
            )
        return Traced(Node(operation, (self.node,)))

    __add__, __radd__ = _method("add"), _method("add", reflected=True)
    __sub__, __rsub__ = _method("subtract"), _method("subtract", reflected=True)
    __mul__, __rmul__ = _method("multiply"), _method("multiply", reflected=True)
    __truediv__, __rtruediv__ = _method("divide"), _method("divide", reflected=True)
    __pow__, __rpow__ = _method("power"), _method("power", reflected=True)
    __iadd__, __isub__ = _in_place("add"), _in_place("subtract")
    __imul__, __itruediv__ = _in_place("multiply"), _in_place("divide")
    __neg__, __abs__ = _method("negative"), _method("absolute")
    __lt__, __le__ = _method("less"), _method("less_equal")
    __gt__, __ge__ = _method("greater"), _method("greater_equal")
    __eq__, __ne__ = _method("equal"), _method("not_equal")  # type: ignore[assignment]


def apply(operation: str, *operands: Any) -> Traced:
    if operation not in ELEMENTWISE:
        raise TypeError(f"{operation} cannot be fused; use {', '.join(sorted(ELEMENTWISE))}")
    return Traced(Node(operation, tuple(map(_as_node, operands))))


def _as_node(value: Any) -> Node:
    if isinstance(value, Traced):
        return value.node
    if isinstance(value, Real):
        return Node("constant", value=float(value))
    raise TypeError(f"a fused rule cannot capture a {type(value).__name__}; pass it as an argument")
