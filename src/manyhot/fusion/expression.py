"""Expression trees, built by running NumPy or torch code on stand-ins for its arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, NoReturn

import numpy as np


@dataclass(frozen=True, eq=False)
class Node:
    """An operation on `operands`.

    `value` is the number of a `constant`, or the name of an `argument`. An `assign` has the name
    of the argument whose shape its operand is broadcast to.
    """

    operation: str
    operands: tuple["Node", ...] = ()
    value: str | float | None = None


# Operations carry NumPy's names, and mean what they mean there.
COMPARISONS = frozenset({"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"})
ELEMENTWISE = COMPARISONS | {
    *("add", "subtract", "multiply", "divide", "power", "negative"),
    *("absolute", "sqrt", "exp", "log", "sign", "minimum", "maximum", "where"),
}
# These run along a row, the last axis, and leave one number for it.
REDUCTIONS = frozenset({"sum", "mean"})

_OTHER_NAMES = {
    **{"sub": "subtract", "mul": "multiply", "div": "divide", "true_divide": "divide"},
    **{"pow": "power", "neg": "negative", "abs": "absolute"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"eq": "equal", "ne": "not_equal"},
}
_COMPOUNDS: dict[str, Callable[..., Any]] = {
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "logical_and": lambda x, y: (x != 0) * (y != 0),
    "logical_or": lambda x, y: (x != 0) + (y != 0),
    "logical_not": lambda x: x == 0,
}
_METHODS = REDUCTIONS | {"clip", "clamp"}


def _method(operation: str, *, reflected: bool = False) -> Callable[..., "Traced"]:
    def method(*operands: Any, **options: Any) -> "Traced":
        result: Traced = _call(operation, operands[::-1] if reflected else operands, options)
        return result

    return method


def _in_place(operation: str) -> Callable[..., "Traced"]:
    def method(self: "Traced", other: Any) -> "Traced":
        result = apply(operation, self, other)
        if self.is_number:
            return result
        self[:] = result
        return self

    return method


class Traced:
    """Stands for an array or a number. `node` is its present value, which an assignment replaces.

    A flag is a boolean array, held as 0 and 1. With a `name`, assignments leave `assign` nodes.
    """

    def __init__(
        self, node: Node, *, is_number: bool = False, is_flag: bool = False, name: str | None = None
    ) -> None:
        self.node = node
        self._name = name
        self.is_number = is_number
        self.is_flag = is_flag

    def __getitem__(self, index: Any) -> "Traced":
        if index is not Ellipsis and not (isinstance(index, slice) and index == slice(None)):
            raise TypeError("a fused rule uses whole arrays, as in x[:]; slice in the call")
        return self

    def __setitem__(self, index: Any, value: Any) -> None:
        if self[index].is_number:
            raise TypeError("a fused rule cannot assign into a number; pass a tensor for it")
        self.node = _as_node(apply("not_equal", value, 0) if self.is_flag else value)
        if self._name is not None:
            self.node = Node("assign", (self.node,), self._name)

    def __bool__(self) -> NoReturn:
        raise TypeError("a fused rule cannot branch on its arguments' values; use where(...)")

    def __float__(self) -> NoReturn:
        raise TypeError("a fused rule's arguments have no value yet; use NumPy's functions on them")

    def __getattr__(self, name: str) -> Any:
        """Functions serve as methods too, as in torch."""
        if _OTHER_NAMES.get(name, name) in ELEMENTWISE or name in _COMPOUNDS:
            return _method(name).__get__(self)
        raise (AttributeError if name.startswith("_") else TypeError)(_refusal(f".{name}"))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _call(name, inputs, options)

    def __array_function__(self, function: Any, _: Any, inputs: Any, options: Any) -> Any:
        return _call(function.__name__, inputs, options)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, inputs: Any, options: Any = None) -> Any:
        if function.__name__ == "equal":
            raise TypeError(_refusal("torch.equal, which compares whole tensors,"))
        return _call(function.__name__, inputs, options or {})

    def clip(self, min: Any = None, max: Any = None) -> "Traced":
        raised = apply("maximum", self, -np.inf if min is None else min)
        return raised if max is None else apply("minimum", raised, max)

    clamp = clip

    def where(self, condition: Any, other: Any) -> "Traced":
        return apply("where", condition, self, other)

    def sum(self, *axis: int, **options: Any) -> "Traced":
        return self._reduce("sum", axis, options)

    def mean(self, *axis: int, **options: Any) -> "Traced":
        return self._reduce("mean", axis, options)

    def _reduce(self, operation: str, axis: tuple[int, ...], options: dict[str, Any]) -> "Traced":
        keeps = options.pop("keepdims", False) or options.pop("keepdim", False)
        axes = [*axis, *(options.pop(name) for name in ("axis", "dim") if name in options)]
        if axes != [-1] or not keeps or options:
            raise TypeError(f"a fused rule reduces rows only: {operation}(axis=-1, keepdims=True)")
        return Traced(Node(operation, (self.node,)))

    __add__, __radd__ = _method("add"), _method("add", reflected=True)
    __sub__, __rsub__ = _method("subtract"), _method("subtract", reflected=True)
    __mul__, __rmul__ = _method("multiply"), _method("multiply", reflected=True)
    __truediv__, __rtruediv__ = _method("divide"), _method("divide", reflected=True)
    __pow__, __rpow__ = _method("power"), _method("power", reflected=True)
    __iadd__, __isub__ = _in_place("add"), _in_place("subtract")
    __imul__, __itruediv__ = _in_place("multiply"), _in_place("divide")
    __ipow__ = _in_place("power")
    __neg__, __abs__ = _method("negative"), _method("absolute")
    __and__, __or__ = _method("logical_and"), _method("logical_or")
    __iand__, __ior__ = _in_place("logical_and"), _in_place("logical_or")
    __invert__ = _method("logical_not")
    __floordiv__, __mod__, __matmul__ = _method("//"), _method("%"), _method("@")
    __len__, __iter__ = _method("len"), _method("iteration")
    __lt__, __le__ = _method("less"), _method("less_equal")
    __gt__, __ge__ = _method("greater"), _method("greater_equal")
    __eq__, __ne__ = _method("equal"), _method("not_equal")  # type: ignore[assignment]


def apply(operation: str, *operands: Any) -> Traced:
    if operation in _COMPOUNDS:
        result: Traced = _COMPOUNDS[operation](*operands)
        return result
    if operation not in ELEMENTWISE:
        raise TypeError(_refusal(operation))
    unary = operation in ("negative", "absolute", "sqrt", "exp", "log", "sign")
    if len(operands) != (1 if unary else 3 if operation == "where" else 2):
        raise TypeError(f"{operation} cannot be fused with {len(operands)} arguments")
    nodes = tuple(map(_as_node, operands))
    chosen = operands[1:] if operation == "where" else operands
    keeps_flags = operation in ("add", "multiply", "minimum", "maximum", "where") and all(
        isinstance(x, Traced) and x.is_flag and not x.is_number for x in chosen
    )
    return Traced(
        # In NumPy and torch, true plus true is true.
        Node("maximum" if keeps_flags and operation == "add" else operation, nodes),
        is_number=all(x.is_number for x in operands if isinstance(x, Traced)),
        is_flag=keeps_flags or operation in COMPARISONS,
    )


def _call(name: str, operands: Any, options: dict[str, Any]) -> Any:
    if name in _METHODS:
        first = operands[0]
        owner = first if isinstance(first, Traced) else Traced(_as_node(first), is_number=True)
        spelled = {key.removeprefix("a_"): value for key, value in options.items()}
        return getattr(owner, name)(*operands[1:], **spelled)
    if options:
        raise TypeError(f"{name} cannot be fused with the option {next(iter(options))}")
    return apply(_OTHER_NAMES.get(name, name), *operands)


def _refusal(what: str) -> str:
    known = ", ".join(sorted(ELEMENTWISE | _METHODS | _COMPOUNDS.keys()))
    return f"{what} cannot be fused; a rule may assign with x[:] = ... and use {known}"


def _as_node(value: Any) -> Node:
    if isinstance(value, Traced):
        return value.node
    if isinstance(value, Real):
        return Node("constant", value=float(value))
    raise TypeError(f"a fused rule cannot capture a {type(value).__name__}; pass it as an argument")
