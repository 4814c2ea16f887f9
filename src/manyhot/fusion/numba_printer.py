"""Print a traced rule as Numba source."""

from collections.abc import Callable, Sequence
from typing import Any

from manyhot.fusion.expression import Node
from manyhot.fusion.printing import form_of
from manyhot.fusion.trace import Program, in_order
from manyhot.kernels.compiler.jit import load_source

_FORMS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "power": "simd.power({0}, {1})",
    "negative": "{real}(-1) * {0}",
    "absolute": "simd.absolute({0})",
    "sqrt": "simd.sqrt({0})",
    "exp": "elementary.exp({0})",
    "log": "elementary.log({0})",
    "sign": "simd.where({0} > 0, {real}(1), simd.where({0} < 0, {real}(-1), {0}))",
    # A NaN on either side comes through, as in NumPy.
    "minimum": "simd.where({0} != {0}, {0}, simd.where({0} < {1}, {0}, {1}))",
    "maximum": "simd.where({0} != {0}, {0}, simd.where({0} > {1}, {0}, {1}))",
    "where": "simd.where({0} != 0, {1}, {2})",
    # LLVM removes the round trip through 0 and 1 where a comparison feeds `where`.
    "less": "simd.where({0} < {1}, {real}(1), {real}(0))",
    "less_equal": "simd.where({0} <= {1}, {real}(1), {real}(0))",
    "greater": "simd.where({0} > {1}, {real}(1), {real}(0))",
    "greater_equal": "simd.where({0} >= {1}, {real}(1), {real}(0))",
    "equal": "simd.where({0} == {1}, {real}(1), {real}(0))",
    "not_equal": "simd.where({0} != {1}, {real}(1), {real}(0))",
    "sum": "simd.lane_sum({0})",
    "mean": "simd.lane_sum({0}) / {real}(simd.lane_count({0}))",
    "assign": "simd.like({model}, {0})",
}

# The general power calls the C library once per lane.
_POWERS = {
    2.0: "{0} * {0}",
    3.0: "{0} * {0} * {0}",
    0.5: "simd.sqrt({0})",
    -0.5: "{real}(1) / simd.sqrt({0})",
    -1.0: "{real}(1) / {0}",
}

_MODULE = """\
from math import inf, nan

from numpy import {dtype} as real

from manyhot.kernels.compiler import elementary
from manyhot.kernels.compiler import simd
from manyhot.kernels.compiler.jit import inline


@inline
def rule({arguments}):
{body}
    return {results},
"""


def print_node(node: Node, operands: Sequence[str], *, real: str = "real", model: str = "") -> str:
    """One operation, in the type named `real`. An assignment takes the type of `model`."""
    if node.operation == "constant":
        return f"{real}({node.value!r})"
    return form_of(node, _FORMS, _POWERS).format(*operands, real=real, model=model)


def print_rule(program: Program, dtype: str) -> str:
    """A module whose `rule` takes numbers or vectors and returns the written values, in order.

    A rule that reduces needs each row as one vector. A value that a row has just one of is a
    number, and each result has the type of the argument that it replaces.
    """
    lines: list[str] = []
    names: dict[Node, str] = {}
    for node in in_order(program.writes.values()):
        if node.operation == "argument":
            names[node] = f"{node.value}_"
            continue
        text = print_node(node, [names[x] for x in node.operands])
        names[node] = f"t{len(lines)}"
        lines.append(f"    {names[node]} = {text}")
    results = ", ".join(f"simd.like({x}_, {names[node]})" for x, node in program.writes.items())
    arguments = ", ".join(f"{name}_" for name in program.arguments)
    return _MODULE.format(dtype=dtype, arguments=arguments, body="\n".join(lines), results=results)


def inline_rule(program: Program, dtype: str) -> Callable[..., Any]:
    """The printed rule, for a kernel to close over."""
    rule: Callable[..., Any] = load_source(print_rule(program, dtype)).rule
    return rule
