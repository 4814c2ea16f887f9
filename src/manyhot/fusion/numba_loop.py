"""Print a planned loop around a traced rule as one Numba kernel, and run it."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from manyhot.arrays import Array
from manyhot.fusion.expression import Node
from manyhot.fusion.plan import Loop, LoopPlan
from manyhot.fusion.printing import LoopPrinter, form_of, indent
from manyhot.fusion.trace import Program
from manyhot.kernels.compiler import parallel
from manyhot.kernels.compiler.access import LINE_BYTES, lanes_for
from manyhot.kernels.compiler.jit import load_source

_FEWEST_LANES = 4
# Rows that indices pick are prefetched about this far ahead.
_BYTES_AHEAD = 2048
_FEWEST_ROWS_AHEAD = 2
_MOST_ROWS_AHEAD = 32
# The processor itself follows a row further than this many numbers.
_MOST_PREFETCHED = 256
# Long rows are cut into tiles, to share them among threads.
_TILE = 4096
# Narrow tiles let the rows that follow reuse the cache lines of a transposed argument.
_STRIDED_TILE = 128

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
    "assign": "simd.like({model}, {0})",
    # Only a single number is reduced this way.
    "sum": "{0}",
    "mean": "{0}",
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
from numpy import {number_dtype} as number
from numpy import int64, uint64

from manyhot.kernels.compiler import elementary
from manyhot.kernels.compiler import simd
from manyhot.kernels.compiler.access import gather, prefetch_each, read, read_one
from manyhot.kernels.compiler.access import scatter, write, write_one
from manyhot.kernels.compiler.jit import kernel


@kernel
def loop(start, stop, rows, width, geometry, numbers, {arrays}):
    ones = simd.splat(real(1), {lanes})
    origin = simd.splat(int64(0), {lanes})
    lane = simd.lane_numbers(origin)
{before}
    for tile_number in range(start // rows, (stop - 1) // rows + 1):
        first = {first}
        end = {end}
        passed = tile_number * rows
        for row in range(max(start - passed, 0), min(stop - passed, rows)):
{body}
"""


class NumbaLoop:
    """A plan's kernel. It computes in `dtype`, and among plain numbers in `number_dtype`.

    With `whole_rows` a row is one vector, which is quicker but compiles anew for each geometry.
    """

    def __init__(
        self, plan: LoopPlan, dtype: str, *, number_dtype: str = "float64", whole_rows: bool = False
    ) -> None:
        self._plan = plan
        self.array_names = [operand.name for operand in plan.loop.operands]
        self.number_names = plan.loop.numbers
        self._number_dtype = np.dtype(number_dtype)
        layouts = {operand.layout for operand in plan.loop.operands}
        width = plan.sizes[-1]
        itemsize = np.dtype(dtype).itemsize
        line = LINE_BYTES // itemsize
        # Otherwise the last axis is no row, but runs along the indices or through all rows.
        has_rows = "indexed" not in layouts and (plan.loop.by_row or plan.loop.axes > 1)
        whole_rows = whole_rows and has_rows
        if whole_rows:
            lanes = width
        elif has_rows and plan.loop.axes > 1:
            lanes = max(lanes_for(width, line), _FEWEST_LANES)
        else:
            lanes = line

        if plan.loop.by_row or whole_rows:
            self._tile = max(width, 1)
        elif "strided" in layouts and plan.loop.axes > 1:
            self._tile = _STRIDED_TILE
        else:
            self._tile = _TILE
        rows_ahead = _BYTES_AHEAD // (max(width, 1) * itemsize)
        rows_ahead = min(max(rows_ahead, _FEWEST_ROWS_AHEAD), _MOST_ROWS_AHEAD)
        geometry = (self._tile, rows_ahead, *plan.geometry())
        self._geometry = np.array(geometry)
        variant = _Variant(dtype, number_dtype, lanes, geometry if whole_rows else None)
        self._body = _kernel(plan.program, plan.loop, variant)

    def run(
        self,
        numbers: Sequence[float],
        arrays: Sequence[Array],
        threads: int,
        length: int | None = None,
    ) -> None:
        """Run the loop over `arrays`: the operands' memory, flat, and then the arrays of indices.

        `length` is the number of indices, where that is not the planned one.
        """
        rows, width = self._plan.rows_and_width(length)
        # An empty row still has a sum.
        tiles = 1 if self._plan.loop.by_row else -(-width // self._tile)
        if rows * tiles == 0:
            return
        threads = parallel.threads_for(rows * width * len(self._plan.strides), threads)
        packed = np.array(numbers, self._number_dtype)
        parallel.run(
            self._body, rows * tiles, threads, rows, width, self._geometry, packed, *arrays
        )


def run_loop(
    plan: LoopPlan, dtype: str, numbers: list[float], *arrays: Array, threads: int
) -> None:
    _loop_for(plan, dtype).run(numbers, arrays, threads)


_loop_for = functools.lru_cache(maxsize=1024)(NumbaLoop)


class _Variant(NamedTuple):
    """What is compiled in, besides the loop. A `geometry` means that a row is one vector."""

    dtype: str
    number_dtype: str
    lanes: int
    geometry: tuple[int, ...] | None


@functools.lru_cache(maxsize=1024)
def _kernel(program: Program, loop: Loop, variant: _Variant) -> Callable[..., None]:
    body: Callable[..., None] = load_source(_Printer(program, loop, variant).module()).loop
    return body


class _Printer(LoopPrinter):
    def __init__(self, program: Program, loop: Loop, variant: _Variant) -> None:
        super().__init__(program, loop)
        self.variant = variant

    def module(self) -> str:
        dtype, number_dtype, lanes, geometry = self.variant
        before = self.index_names()
        for at, name in enumerate(["tile", "rows_ahead", *self.geometry_names()]):
            before.append(f"{name} = {geometry[at] if geometry else f'geometry[{at}]'}")
        for node in self.per_call:
            before += self._number(node)
        body = self._row_starts()
        for node in self.per_row:
            body += self._per_row(node)
        body += self._writes()
        return _MODULE.format(
            dtype=dtype,
            number_dtype=number_dtype,
            arrays=", ".join(self.array_names()),
            lanes=lanes,
            # With constant bounds, LLVM drops the loop along the row and its masks.
            first=0 if geometry else "tile_number * tile",
            end=lanes if geometry else "min(first + tile, width)",
            before="\n".join(indent(before)),
            body="\n".join(indent(body, 3)),
        )

    def _row_starts(self) -> list[str]:
        lines = self.outer_indices()
        for i, (_, layout, axis, _) in enumerate(self.loop.operands):
            lines.append(f"at{i} = {' + '.join(self.outer_steps(i)) or 0}")
            if axis is None or layout == "indexed":
                continue
            here = f"i{axis}" if axis >= 0 else "0"
            ahead = f"min({here} + rows_ahead, len(index{i}) - 1)"
            last = "end - 1" if layout == "dense" else f"(end - 1) * step{i}_{self.last}"
            lines += [
                f"coming{i} = at{i} + index{i}[uint64({ahead})] * row_step{i}",
                f"simd.prefetch(x{i}, coming{i} + {last})",
                f"at{i} += index{i}[uint64({here})] * row_step{i}",
            ]
        return lines

    def _number(self, node: Node) -> list[str]:
        if node.operation == "argument":
            text = f"numbers[{self.loop.numbers.index(str(node.value))}]"
        elif node.operation == "constant":
            text = f"number({node.value!r})"
        else:
            operands = [f"{self.names[operand]}_number" for operand in node.operands]
            text = form_of(node, _FORMS, _POWERS).format(*operands, real="number")
        name = self.names[node]
        return [f"{name}_number = {text}", f"{name} = real({name}_number)"]

    def _per_row(self, node: Node) -> list[str]:
        name = self.names[node]
        if node.operation == "argument":
            i = self.place_of(node)
            return [f"{name} = read_one(x{i}, at{i}, real(0))"]
        if not self.adds_along_row(node):
            return [self._operation(node, "real(0)")]
        term = self.names[node.operands[0]]
        adding = f"total += simd.where(lane < count, {term}, real(0))"
        divisor = " / real(end)" if node.operation == "mean" else ""
        return [
            "total = ones - ones",
            *self._along_row(node.operands, [adding]),
            f"{name} = simd.lane_sum(total){divisor}",
        ]

    def _writes(self) -> list[str]:
        results, vectors, singles = [], [], []
        for argument, node in self.program.writes.items():
            i = self.places[argument]
            name = self.names[node]
            if node in self.varying:
                verb = "write" if self.loop.operands[i].layout == "dense" else "scatter"
                vectors.append(f"{verb}(x{i}, {self._position(i)}, count, {name})")
                results.append(node)
            else:
                singles.append(f"write_one(x{i}, at{i}, {name})")
        if not results:
            return singles
        return self._along_row(results, vectors) + singles

    def _along_row(self, results: Sequence[Node], finish: list[str]) -> list[str]:
        """A pass over the row that computes `results`, a vector at a time."""
        lines = ["count = end - column", *self._prefetches()]
        for node in self.per_vector(results):
            if node.operation == "argument":
                i = self.place_of(node)
                verb = "read" if self.loop.operands[i].layout == "dense" else "gather"
                lines.append(f"{self.names[node]} = {verb}(x{i}, {self._position(i)}, count, ones)")
            else:
                lines.append(self._operation(node, "ones"))
        return [f"for column in range(first, end, {self.variant.lanes}):", *indent(lines + finish)]

    def _prefetches(self) -> list[str]:
        line = LINE_BYTES // np.dtype(self.variant.dtype).itemsize
        lines = []
        for i, (_, layout, axis, _) in enumerate(self.loop.operands):
            if layout == "dense" and axis is not None:
                for step in range(0, min(self.variant.lanes, _MOST_PREFETCHED), line):
                    lines.append(f"simd.prefetch(x{i}, coming{i} + column + {step})")
            elif layout == "indexed":
                ahead = _MOST_ROWS_AHEAD
                coming = f"read(index{i}, column + {ahead}, count - {ahead}, origin)"
                lines.append(f"prefetch_each(x{i}, {coming} * row_step{i} + at{i})")
        return lines

    def _operation(self, node: Node, model: str) -> str:
        """The line that computes a node. An assignment takes the type of `model`."""
        operands = [self.names[operand] for operand in node.operands]
        text = form_of(node, _FORMS, _POWERS).format(*operands, real="real", model=model)
        return f"{self.names[node]} = {text}"

    def _position(self, i: int) -> str:
        return {
            "dense": f"at{i} + column",
            "strided": f"(lane + column) * step{i}_{self.last} + at{i}",
            "indexed": f"read(index{i}, column, count, origin) * row_step{i} + at{i}",
        }[self.loop.operands[i].layout]
