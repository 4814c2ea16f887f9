"""Print a planned loop around a traced rule as one Triton kernel, and run it."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from manyhot.fusion.expression import REDUCTIONS, Node
from manyhot.fusion.plan import Loop, Plan, varying_nodes
from manyhot.fusion.trace import Program, in_order
from manyhot.kernels.compiler.jit import load_source
from manyhot.kernels.gpu.jit import bits_of, blocks, lanes_for, run

# A square tile lets a transposed argument use whole sectors of memory too.
_TILE, _STRIDED_COLUMNS = 1024, 32

_FORMS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "divide({0}, {1})",
    "power": "power({0}, {1})",
    "negative": "{0} * -1.0",
    "absolute": "tl.abs({0})",
    "sqrt": "sqrt({0})",
    "exp": "tl.exp({0})",
    "log": "tl.log({0})",
    "sign": "tl.where({0} > 0, 1.0, tl.where({0} < 0, -1.0, {0}))",
    # A NaN on either side comes through, as in NumPy.
    "minimum": "tl.where(({0} != {0}) | ({0} < {1}), {0}, {1})",
    "maximum": "tl.where(({0} != {0}) | ({0} > {1}), {0}, {1})",
    "where": "tl.where({0} != 0, {1}, {2})",
    "less": "({0} < {1}).to({0}.dtype)",
    "less_equal": "({0} <= {1}).to({0}.dtype)",
    "greater": "({0} > {1}).to({0}.dtype)",
    "greater_equal": "({0} >= {1}).to({0}.dtype)",
    "equal": "({0} == {1}).to({0}.dtype)",
    "not_equal": "({0} != {1}).to({0}.dtype)",
    # A reduction gets here only over a single number, which is its own sum and mean.
    **dict.fromkeys(("assign", *REDUCTIONS), "{0}"),
}
_POWERS = {
    2.0: "{0} * {0}",
    3.0: "{0} * {0} * {0}",
    0.5: "sqrt({0})",
    -0.5: "divide(tl.full((1, 1), 1, {0}.dtype), sqrt({0}))",
    -1.0: "divide(tl.full((1, 1), 1, {0}.dtype), {0})",
}

_MODULE = """\
import triton.language as tl

from manyhot.kernels.gpu.elementary import divide, from_bits, power, read, sqrt, write
from manyhot.kernels.gpu.jit import kernel


@kernel({varying})
def loop(
    {arguments},
    real: tl.constexpr, height: tl.constexpr, columns: tl.constexpr,
    tiled: tl.constexpr, singles: tl.constexpr, vectors: tl.constexpr,
):
    program = tl.program_id(0).to(tl.int64)
    if tiled:
        across = (tl.cast(width, tl.int64) + columns - 1) // columns
        first, program = program % across * columns, program // across
        end = first + columns
    else:
        first, end = program * 0, program * 0 + width
    row = program * height + tl.arange(0, height)[:, None]
    live, lane = row < rows, tl.arange(0, columns)[None, :].to(tl.int64)
    unit = tl.full((1, 1), 1, tl.float64)
{body}
"""


def run_loop(plan: Plan, dtype: str, numbers: list[float], *arrays: Tensor) -> None:
    """`arrays` are the operands' memory, flat, and then the indices of those that have some."""
    body, geometry, launches = _prepare(plan, dtype)
    memory = [x.view(torch.uint8) if x.dtype == torch.bool else x for x in arrays]
    arguments = *memory, *map(bits_of, numbers), *geometry
    for programs, constants in launches:
        # Without fused multiply-adds, results round as on the CPU.
        run(body, programs, *arguments, *constants, enable_fp_fusion=False)


def _prepare(plan: Plan, dtype: str) -> tuple[Any, list[int], list[tuple[int, tuple[Any, ...]]]]:
    """The kernel, its sizes and strides, and each launch's programs and constants."""
    *outer, width = plan.sizes
    rows, loop = math.prod(outer), plan.loop
    is_strided = any(operand.layout == "strided" for operand in loop.operands)
    columns = lanes_for(width, _STRIDED_COLUMNS if is_strided else _TILE) if outer else _TILE
    shape = getattr(tl, dtype), _TILE // columns, columns
    down = blocks(rows, _TILE // columns)
    tiles = down * blocks(width, columns)
    if not loop.by_row:
        launches = [(tiles, (*shape, True, True, True))]
    elif width <= _TILE or _reduces(plan.program):
        launches = [(down, (*shape, False, True, True))]
    else:
        # Many programs share a long row, so its single numbers change after all have read them.
        launches = [(tiles, (*shape, True, False, True)), (down, (*shape, False, True, False))]
    geometry = [rows, width, *outer[1:], *(step for steps in plan.strides for step in steps)]
    return _kernel(plan.program, loop), geometry, launches


def _reduces(program: Program) -> bool:
    return any(node.operation in REDUCTIONS for node in in_order(program.writes.values()))


@functools.lru_cache(maxsize=1024)
def _kernel(program: Program, loop: Loop) -> Any:
    return load_source(_Printer(program, loop).module()).loop


def _indent(lines: Iterable[str]) -> list[str]:
    return ["    " + line for line in lines]


class _Printer:
    """Each node is printed as far out as it can stand: per call, per row or per tile.

    Operand i is the array `x{i}` with the indices `index{i}`, and its rows begin at `at{i}`.
    """

    def __init__(self, program: Program, loop: Loop) -> None:
        self.program, self.loop = program, loop
        self.nodes = in_order(program.writes.values())
        self.names = {node: f"t{i}" for i, node in enumerate(self.nodes)}
        self.places = {operand.name: i for i, operand in enumerate(loop.operands)}
        singles = {operand.name for operand in loop.operands if operand.layout == "single"}
        self.varying = varying_nodes(self.nodes, singles | set(loop.numbers), loop.by_row)
        self.last = loop.axes - 1

    def module(self) -> str:
        operands = list(enumerate(self.loop.operands))
        numbers = [f"number{i}" for i in range(len(self.loop.numbers))]
        arguments = [f"x{i}" for i, _ in operands]
        arguments += [f"index{i}" for i, operand in operands if operand.index_axis is not None]
        arguments += [*numbers, "rows", "width", *(f"size{axis}" for axis in range(1, self.last))]
        for i, _ in operands:
            arguments += [*(f"step{i}_{axis}" for axis in range(self.loop.axes)), f"row_step{i}"]

        body = self._row_starts()
        fixed: set[Node] = set()
        for node in self.nodes:
            is_array = node.operation in ("argument", "assign") and node.value in self.places
            is_elementwise = not is_array and node.operation not in REDUCTIONS
            if is_elementwise and fixed.issuperset(node.operands):
                fixed.add(node)
                body += self._number(node)
            elif node not in self.varying:
                body += self._per_row(node)
        return _MODULE.format(
            varying=", ".join(map(repr, ["rows", *numbers])),
            arguments=", ".join(arguments),
            body="\n".join(_indent([*body, *self._writes()])),
        )

    def _row_starts(self) -> list[str]:
        lines = ["i0 = row"]
        lines += [f"i0, i{n} = i0 // size{n}, i0 % size{n}" for n in range(self.last - 1, 0, -1)]
        for i, (_, layout, axis) in enumerate(self.loop.operands):
            terms = [f"i{outer} * step{i}_{outer}" for outer in range(self.last)] or ["row * 0"]
            if axis is not None and layout != "indexed":
                here = f"i{axis}" if axis >= 0 else "row * 0"
                terms.append(f"tl.load(index{i} + {here}, live, 0) * row_step{i}")
            lines.append(f"at{i} = x{i} + ({' + '.join(terms)})")
        return lines

    def _number(self, node: Node) -> list[str]:
        """Arithmetic among numbers is in float64, as in Python."""
        if node.operation == "argument":
            text = f"unit * from_bits(number{self.loop.numbers.index(str(node.value))})"
        elif isinstance(node.value, float):
            text = f"unit * from_bits({bits_of(node.value)})  # {node.value}"
        else:
            text = self._operation(node, "_64")
        name = self.names[node]
        return [f"{name}_64 = {text}", f"{name} = {name}_64.to(real)"]

    def _per_row(self, node: Node) -> list[str]:
        name = self.names[node]
        if node.operation == "argument":
            return [f"{name} = read(at{self.places[str(node.value)]}, live, real)"]
        if node.operation not in REDUCTIONS or node.operands[0] not in self.varying:
            return [f"{name} = {self._operation(node)}"]
        adding = f"total += tl.where(mask, {self.names[node.operands[0]]}, 0)"
        lines = ["total = tl.full((height, columns), 0, real)"]
        lines += [*self._along_row(node.operands, [adding]), f"{name} = tl.sum(total, 1)[:, None]"]
        if node.operation == "mean":
            lines.append(f"{name} = divide({name}, (unit * width).to(real))")
        return lines

    def _writes(self) -> list[str]:
        results, vectors, singles = [], [], []
        for argument, node in self.program.writes.items():
            i, name = self.places[argument], self.names[node]
            if node in self.varying:
                vectors.append(f"write({self._pointer(i)}, {name}, mask)")
                results.append(node)
            else:
                singles.append(f"write(at{i}, {name}, live & (first == 0))")
        # Several warps read a row's single number, and none may write before all have.
        lines = ["tl.debug_barrier()"] if self.loop.by_row else []
        if results:
            lines += ["if vectors:", *_indent(self._along_row(results, vectors))]
        return lines + (["if singles:", *_indent(singles)] if singles else [])

    def _along_row(self, results: Sequence[Node], finish: list[str]) -> list[str]:
        """A pass over this program's columns that computes `results`."""
        lines = ["column = start + lane", "mask = live & (column < width)"]
        for i, operand in enumerate(self.loop.operands):
            if operand.layout == "indexed":
                lines.append(f"picked{i} = tl.load(index{i} + column, column < width, 0)")
        for node in in_order(results, known=set(self.nodes) - self.varying):
            if node.operation == "argument":
                text = f"read({self._pointer(self.places[str(node.value)])}, mask, real)"
            else:
                text = self._operation(node)
            lines.append(f"{self.names[node]} = {text}")
        return ["for start in range(first, end, columns):", *_indent([*lines, *finish])]

    def _operation(self, node: Node, suffix: str = "") -> str:
        form = _FORMS[node.operation]
        if node.operation == "power" and isinstance(exponent := node.operands[1].value, float):
            form = _POWERS.get(exponent, form)
        return form.format(*(self.names[operand] + suffix for operand in node.operands))

    def _pointer(self, i: int) -> str:
        return {
            "dense": f"at{i} + column",
            "strided": f"at{i} + column * step{i}_{self.last}",
            "indexed": f"at{i} + picked{i} * row_step{i}",
        }[self.loop.operands[i].layout]
