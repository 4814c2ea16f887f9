"""Print a traced rule as Numba source."""

from collections.abc import Callable
from typing import Any

from manyhot.fusion.expression import Node
from manyhot.fusion.trace import Program
from manyhot.kernels.cpu.jit import load_source

_FORMS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "power": "simd.power({0}, {1})",
    "negative": "real(-1) * {0}",
    "absolute": "simd.absolute({0})",
    "sqrt": "simd.sqrt({0})",
    "exp": "simd.exp({0})",
    "log": "simd.log({0})",
    "sign": "simd.where({0} > 0, real(1), simd.where({0} < 0, real(-1), {0}))",
    # A NaN on either side comes through, as in NumPy.
    "minimum": "simd.where({0} != {0}, {0}, simd.where({0} < {1}, {0}, {1}))",
    "maximum": "simd.where({0} != {0}, {0}, simd.where({0} > {1}, {0}, {1}))",
    "where": "simd.where({0} != 0, {1}, {2})",
    # LLVM removes the round trip through 0 and 1 where a comparison feeds `where`.
    "less": "simd.where({0} < {1}, real(1), real(0))",
    "less_equal": "simd.where({0} <= {1}, real(1), real(0))",
    "greater": "simd.where({0} > {1}, real(1), real(0))",
    "greater_equal": "simd.where({0} >= {1}, real(1), real(0))",
    "equal": "simd.where({0} == {1}, real(1), real(0))",
    "not_equal": "simd.where({0} != {1}, real(1), real(0))",
    "sum": "simd.lane_sum({0})",
    "mean": "simd.lane_sum({0}) / real(simd.lane_count({0}))",
}

_MODULE = """\
from math import inf, nan

from numpy import {dtype} as real

from manyhot.kernels.cpu import simd
from manyhot.kernels.cpu.jit import inline


@inline
def rule({arguments}):
{body}
    return {results},
"""


def print_rule(program: Program, dtype: str) -> str:
    """A module whose `rule` takes numbers or vectors and returns the written values, in order.

    A rule that reduces needs each row as one vector. A value that a row has just one of is a
    number, and each result has the type of the argument that it replaces.
    """
    lines: list[str] = []
    names: dict[Node, str] = {}

    def name_of(node: Node) -> str:
        if node.operation == "argument":
            return f"{node.value}_"
        if node.operation == "constant":
            return f"real({node.value!r})"
        if node not in names:
            text = _FORMS[node.operation].format(*map(name_of, node.operands))
            names[node] = f"t{len(names)}"
            lines.append(f"    {names[node]} = {text}")
        return names[node]

    results = ", ".join(
        f"simd.like({name}_, {name_of(node)})" for name, node in program.writes.items()
    )
    arguments = ", ".join(f"{name}_" for name in program.arguments)
    return _MODULE.format(dtype=dtype, arguments=arguments, body="\n".join(lines), results=results)


def inline_rule(program: Program, dtype: str) -> Callable[..., Any]:
    """The printed rule, for a kernel to close over."""
    rule: Callable[..., Any] = load_source(print_rule(program, dtype)).rule
    return rule
