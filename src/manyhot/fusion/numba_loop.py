"""Print a planned loop around a traced rule as one Numba kernel, and run it."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from manyhot.arrays import Array
from manyhot.fusion.expression import REDUCTIONS, Node
from manyhot.fusion.numba_printer import print_node
from manyhot.fusion.plan import Loop, Plan, varying_nodes
from manyhot.fusion.trace import Program, in_order
from manyhot.kernels.compiler import parallel
from manyhot.kernels.compiler.access import lanes_for
from manyhot.kernels.compiler.jit import load_source

_LINE_BYTES, _FEWEST_LANES = 64, 4
_ROWS_AHEAD = 16
# Long rows are cut into tiles, to share them among threads. Narrow tiles let the rows that follow
# reuse the cache lines of a transposed argument.
_TILE, _STRIDED_TILE = 4096, 128

_MODULE = """\
from math import inf, nan

from numpy import {dtype} as real
from numpy import float64, int64

from manyhot.kernels.compiler import elementary
from manyhot.kernels.compiler import simd
from manyhot.kernels.compiler.access import gather, read, read_one, scatter, write, write_one
from manyhot.kernels.compiler.jit import kernel


@kernel
def loop(start, stop, geometry, numbers, {arrays}):
    ones, origin = simd.splat(real(1), {lanes}), simd.splat(int64(0), {lanes})
    lane = simd.lane_numbers(origin)
{before}
    first, row = start // rows * tile, start % rows
    for _ in range(start, stop):
        end = min(first + tile, width)
{body}
        row += 1
        if row == rows:
            first, row = end, 0
"""


def run_loop(plan: Plan, dtype: str, numbers: list[float], *arrays: Array, threads: int) -> None:
    """`arrays` are the operands' memory, flat, and then the indices of those that have some."""
    body, geometry, pieces = _prepare(plan, dtype)
    if pieces:
        threads = parallel.threads_for(math.prod(plan.sizes) * len(plan.strides), threads)
        parallel.run(body, pieces, threads, geometry, np.array(numbers), *arrays)


@functools.lru_cache(maxsize=1024)
def _prepare(plan: Plan, dtype: str) -> tuple[Callable[..., None], Array, int]:
    *outer, width = plan.sizes
    rows, tile, tiles = math.prod(outer), width, 1
    if not plan.loop.by_row:
        is_strided = any(operand.layout == "strided" for operand in plan.loop.operands)
        tile = _STRIDED_TILE if is_strided and outer else _TILE
        tiles = -(-width // tile)
    lanes = max(lanes_for(width, _LINE_BYTES // np.dtype(dtype).itemsize), _FEWEST_LANES)
    geometry = [rows, width, tile, *outer, *(step for steps in plan.strides for step in steps)]
    return _kernel(plan.program, plan.loop, dtype, lanes), np.array(geometry), rows * tiles


@functools.lru_cache(maxsize=1024)
def _kernel(program: Program, loop: Loop, dtype: str, lanes: int) -> Callable[..., None]:
    body: Callable[..., None] = load_source(_Printer(program, loop, lanes).module(dtype)).loop
    return body


def _indent(lines: Iterable[str], depth: int = 1) -> list[str]:
    return ["    " * depth + line for line in lines]


class _Printer:
    """Each node is printed as far out as it can stand: per call, per row or per vector.

    Operand i is the array `x{i}` with the indices `index{i}`, and its row begins at `at{i}`.
    """

    def __init__(self, program: Program, loop: Loop, lanes: int) -> None:
        self.program, self.loop, self.lanes = program, loop, lanes
        self.nodes = in_order(program.writes.values())
        self.names = {node: f"t{i}" for i, node in enumerate(self.nodes)}
        self.places = {operand.name: i for i, operand in enumerate(loop.operands)}
        singles = {operand.name for operand in loop.operands if operand.layout == "single"}
        self.varying = varying_nodes(self.nodes, singles | set(loop.numbers), loop.by_row)
        self.last = loop.axes - 1

    def module(self, dtype: str) -> str:
        operands = list(enumerate(self.loop.operands))
        arrays = [f"x{i}" for i, _ in operands]
        arrays += [f"index{i}" for i, operand in operands if operand.index_axis is not None]
        geometry = ["rows", "width", "tile", *(f"size{axis}" for axis in range(self.last))]
        for i, _ in operands:
            geometry += [*(f"step{i}_{axis}" for axis in range(self.loop.axes)), f"row_step{i}"]
        before = [f"{name} = geometry[{at}]" for at, name in enumerate(geometry)]
        body = self._row_starts()

        fixed: set[Node] = set()
        for node in self.nodes:
            is_array = node.operation in ("argument", "assign") and node.value in self.places
            if (
                not is_array
                and node.operation not in REDUCTIONS
                and fixed.issuperset(node.operands)
            ):
                fixed.add(node)
                before += self._number(node)
            elif node not in self.varying:
                body += self._per_row(node)
        body += self._writes()
        return _MODULE.format(
            dtype=dtype,
            arrays=", ".join(arrays),
            lanes=self.lanes,
            before="\n".join(_indent(before)),
            body="\n".join(_indent(body, 2)),
        )

    def _row_starts(self) -> list[str]:
        lines = ["i0 = row"]
        lines += [f"i0, i{axis} = divmod(i0, size{axis})" for axis in range(self.last - 1, 0, -1)]
        for i, (_, layout, axis) in enumerate(self.loop.operands):
            terms = [f"i{outer} * step{i}_{outer}" for outer in range(self.last)]
            lines.append(f"at{i} = {' + '.join(terms) or 0}")
            if axis is None or layout == "indexed":
                continue
            here = f"i{axis}" if axis >= 0 else "0"
            ahead = f"min({here} + {_ROWS_AHEAD}, len(index{i}) - 1)"
            lines += [
                f"coming{i} = at{i} + index{i}[{ahead}] * row_step{i}",
                f"simd.prefetch(x{i}, coming{i} + (end - 1) * step{i}_{self.last})",
                f"at{i} += index{i}[{here}] * row_step{i}",
            ]
        return lines

    def _number(self, node: Node) -> list[str]:
        """Arithmetic among numbers is in float64, as in Python."""
        if node.operation == "argument":
            text = f"numbers[{self.loop.numbers.index(str(node.value))}]"
        else:
            text = print_node(node, [f"{self.names[x]}_64" for x in node.operands], real="float64")
        name = self.names[node]
        return [f"{name}_64 = {text}", f"{name} = real({name}_64)"]

    def _per_row(self, node: Node) -> list[str]:
        name = self.names[node]
        if node.operation == "argument":
            i = self.places[str(node.value)]
            return [f"{name} = read_one(x{i}, at{i}, real(0))"]
        if node.operation not in REDUCTIONS or node.operands[0] not in self.varying:
            return [self._operation(node, "real(0)")]
        term = self.names[node.operands[0]]
        adding = f"total += simd.where(lane < count, {term}, real(0))"
        divisor = " / real(width)" if node.operation == "mean" else ""
        finish = f"{name} = simd.lane_sum(total){divisor}"
        return ["total = ones - ones", *self._along_row(node.operands, [adding]), finish]

    def _writes(self) -> list[str]:
        results, vectors, singles = [], [], []
        for argument, node in self.program.writes.items():
            i, name = self.places[argument], self.names[node]
            if node in self.varying:
                verb = "write" if self.loop.operands[i].layout == "dense" else "scatter"
                vectors.append(f"{verb}(x{i}, {self._position(i)}, count, {name})")
                results.append(node)
            else:
                singles.append(f"write_one(x{i}, at{i}, {name})")
        return [*(self._along_row(results, vectors) if results else []), *singles]

    def _along_row(self, results: Sequence[Node], finish: list[str]) -> list[str]:
        """A pass over the row that computes `results`, a vector at a time."""
        lines = ["count = end - column"]
        for i, (_, layout, axis) in enumerate(self.loop.operands):
            if layout == "dense" and axis is not None:
                lines.append(f"simd.prefetch(x{i}, coming{i} + column)")
            elif layout == "indexed":
                lines.append(f"places{i} = read(index{i}, column, count, origin) * row_step{i}")
        for node in in_order(results, known=set(self.nodes) - self.varying):
            if node.operation == "argument":
                i = self.places[str(node.value)]
                verb = "read" if self.loop.operands[i].layout == "dense" else "gather"
                lines.append(f"{self.names[node]} = {verb}(x{i}, {self._position(i)}, count, ones)")
            else:
                lines.append(self._operation(node, "ones"))
        return [f"for column in range(first, end, {self.lanes}):", *_indent([*lines, *finish])]

    def _operation(self, node: Node, model: str) -> str:
        operands = [self.names[operand] for operand in node.operands]
        # A reduction gets here only over a single number, which is its own sum and mean.
        is_copy = node.operation in REDUCTIONS
        text = operands[0] if is_copy else print_node(node, operands, model=model)
        return f"{self.names[node]} = {text}"

    def _position(self, i: int) -> str:
        return {
            "dense": f"at{i} + column",
            "strided": f"(lane + column) * step{i}_{self.last} + at{i}",
            "indexed": f"places{i} + at{i}",
        }[self.loop.operands[i].layout]
