"""Print a planned loop around a traced rule as one Triton kernel, and run it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from manyhot.fusion.expression import Node
from manyhot.fusion.plan import Loop, LoopPlan
from manyhot.fusion.printing import LoopPrinter, form_of, indent
from manyhot.fusion.trace import Program
from manyhot.kernels.compiler.access import lanes_for
from manyhot.kernels.compiler.jit import load_source
from manyhot.kernels.gpu.jit import bits_of, blocks, run

# A square tile lets a transposed argument use whole sectors of memory too.
_TILE = 1024
_STRIDED_COLUMNS = 32
# The widest load takes 16 bytes, which is this many numbers of a half type.
_VECTOR = 8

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
    "assign": "{0}",
    # Only a single number is reduced this way.
    "sum": "{0}",
    "mean": "{0}",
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

from manyhot.kernels.gpu.elementary import divide, from_bits, number, power, read, sqrt, write
from manyhot.kernels.gpu.jit import kernel


@kernel({varying})
def loop(
    {arguments},
    real: tl.constexpr, height: tl.constexpr, columns: tl.constexpr, multiple: tl.constexpr,
    tiled: tl.constexpr, singles: tl.constexpr, vectors: tl.constexpr,
):
{hints}
    program = tl.program_id(0).to(tl.int64)
    if tiled:
        across = (tl.cast(width, tl.int64) + columns - 1) // columns
        first = program % across * columns
        program = program // across
        end = first + columns
    else:
        first = program * 0
        end = first + width
    row = program * height + tl.arange(0, height)[:, None]
    live = row < rows
    lane = tl.arange(0, columns)[None, :].to(tl.int64)
    unit = tl.full((1, 1), 1, tl.float64)
{body}
"""


def run_loop(
    plan: LoopPlan,
    dtype: str,
    numbers: Sequence[float | Tensor],
    *arrays: Tensor,
    length: int | None = None,
) -> None:
    """Run the loop over `arrays`: the operands' memory, flat, and then the arrays of indices.

    `length` is the number of indices, where that is not the planned one.
    """
    rows, width = plan.rows_and_width(length)
    memory = [x.view(torch.uint8) if x.dtype == torch.bool else x for x in arrays]
    arguments = *memory, *map(number_argument, numbers), rows, width, *plan.geometry()
    columns = _columns(plan.loop, width)
    height = _TILE // columns
    multiple = math.gcd(_VECTOR, width, *_dense_steps(plan))
    body = _kernel(plan.program, plan.loop)

    def launch(*, tiled: bool, singles: bool = True, vectors: bool = True) -> None:
        programs = blocks(rows, height) * (blocks(width, columns) if tiled else 1)
        constants = getattr(tl, dtype), height, columns, multiple, tiled, singles, vectors
        # Without fused multiply-adds, results round as on the CPU.
        run(body, programs, *arguments, *constants, enable_fp_fusion=False)

    if not plan.loop.by_row:
        launch(tiled=True)
    elif width <= _TILE or plan.program.reduces():
        launch(tiled=False)
    else:
        # Many programs share a long row, so its single numbers change after all have read them.
        launch(tiled=True, singles=False)
        launch(tiled=False, vectors=False)


def number_argument(number: float | Tensor) -> int | Tensor:
    """A number as `elementary.number` takes it. A tensor is read when the kernel runs."""
    return number if isinstance(number, Tensor) else bits_of(number)


def _dense_steps(plan: LoopPlan) -> list[int]:
    """The strides between the rows of the operands that vectors can load."""
    steps = []
    for operand, (*outer, _, row_step) in zip(plan.loop.operands, plan.strides, strict=True):
        if operand.layout == "dense":
            steps += [*outer, row_step]
    return steps


def _columns(loop: Loop, width: int) -> int:
    """How wide a program's tile is."""
    if loop.axes == 1:
        return _TILE
    is_strided = any(operand.layout == "strided" for operand in loop.operands)
    return lanes_for(width, _STRIDED_COLUMNS if is_strided else _TILE)


@functools.lru_cache(maxsize=1024)
def _kernel(program: Program, loop: Loop) -> Any:
    return load_source(TritonPrinter(program, loop).module()).loop


class TritonPrinter(LoopPrinter):
    def module(self) -> str:
        numbers = self.number_names()
        arguments = [*self.array_names(), *numbers, "rows", "width", *self.geometry_names()]
        body = self.index_names() + self._row_starts() + self.rule()
        return _MODULE.format(
            varying=", ".join(map(repr, ["rows", *numbers])),
            arguments=", ".join(arguments),
            hints="\n".join(indent(self._hints())),
            body="\n".join(indent(body)),
        )

    def number_names(self) -> list[str]:
        return [f"number{i}" for i in range(len(self.loop.numbers))]

    def rule(self) -> list[str]:
        """The lines that follow once each operand's row has been found."""
        lines = []
        for node in self.per_call:
            lines += self._number(node)
        for node in self.per_row:
            lines += self._per_row(node)
        return lines + self._writes()

    def vector(self, node: Node) -> str:
        """An argument's numbers in the columns of this pass."""
        return f"read({self._pointer(self.place_of(node))}, mask, real)"

    def _hints(self) -> list[str]:
        """Lines that change no value, but show the compiler that rows hold whole vectors."""
        names = ["width"]
        for i, operand in enumerate(self.loop.operands):
            if operand.layout == "dense":
                names += [*(f"step{i}_{axis}" for axis in range(self.last)), f"row_step{i}"]
        return [f"{name} = {name} // multiple * multiple" for name in names]

    def _row_starts(self) -> list[str]:
        lines = self.outer_indices()
        for i, (_, layout, axis, _) in enumerate(self.loop.operands):
            terms = self.outer_steps(i) or ["row * 0"]
            if axis is not None and layout != "indexed":
                here = f"i{axis}" if axis >= 0 else "row * 0"
                terms.append(f"tl.load(index{i} + {here}, live, 0) * row_step{i}")
            lines.append(f"at{i} = x{i} + ({' + '.join(terms)})")
        return lines

    def _number(self, node: Node) -> list[str]:
        """Arithmetic among numbers is in float64, as in Python."""
        if node.operation == "argument":
            text = f"unit * number(number{self.loop.numbers.index(str(node.value))}, real)"
        elif isinstance(node.value, float):
            text = f"unit * from_bits({bits_of(node.value)})  # {node.value}"
        else:
            text = self._operation(node, "_64")
        name = self.names[node]
        return [f"{name}_64 = {text}", f"{name} = {name}_64.to(real)"]

    def _per_row(self, node: Node) -> list[str]:
        name = self.names[node]
        if node.operation == "argument":
            return [f"{name} = read(at{self.place_of(node)}, live, real)"]
        if not self.adds_along_row(node):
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
            i = self.places[argument]
            name = self.names[node]
            if node in self.varying:
                vectors.append(f"write({self._pointer(i)}, {name}, mask)")
                results.append(node)
            else:
                singles.append(f"write(at{i}, {name}, live & (first == 0))")
        # Several warps read a row's single number, and none may write before all have.
        lines = ["tl.debug_barrier()"] if self.loop.by_row else []
        if results:
            lines += ["if vectors:", *indent(self._along_row(results, vectors))]
        return lines + (["if singles:", *indent(singles)] if singles else [])

    def _along_row(self, results: Sequence[Node], finish: list[str]) -> list[str]:
        """A pass over this program's columns that computes `results`."""
        lines = ["column = start + lane", "mask = live & (column < width)"]
        for i, operand in enumerate(self.loop.operands):
            if operand.layout == "indexed":
                lines.append(f"picked{i} = tl.load(index{i} + column, column < width, 0)")
        for node in self.per_vector(results):
            text = self.vector(node) if node.operation == "argument" else self._operation(node)
            lines.append(f"{self.names[node]} = {text}")
        return ["for start in range(first, end, columns):", *indent([*lines, *finish])]

    def _operation(self, node: Node, suffix: str = "") -> str:
        operands = [self.names[operand] + suffix for operand in node.operands]
        return form_of(node, _FORMS, _POWERS).format(*operands)

    def _pointer(self, i: int) -> str:
        return {
            "dense": f"at{i} + column",
            "strided": f"at{i} + column * step{i}_{self.last}",
            "indexed": f"at{i} + picked{i} * row_step{i}",
        }[self.loop.operands[i].layout]
