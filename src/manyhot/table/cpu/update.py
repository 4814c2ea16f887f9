"""An optimizer's rule as one kernel over chosen rows."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.fusion.expression import REDUCTIONS, Node
from manyhot.fusion.numba_printer import print_rule
from manyhot.fusion.trace import trace
from manyhot.kernels.compiler import parallel
from manyhot.kernels.compiler.jit import load_source
from manyhot.table.cpu.pooling import MAX_LANES

_LANES_OF_ANY_WIDTH = 16

_KERNEL = """
from manyhot.kernels.cpu.embedding import fetch
from manyhot.kernels.compiler.jit import kernel
from manyhot.kernels.compiler.simd import load, store


@kernel
def update(start, stop, rows, grads, arrays, columns, settings):
    width = {width}
{prologue}
    for i in range(start, stop):
        row, ahead = rows[i], rows[min(i + {ahead}, stop - 1)]
{row}
"""


class Update:
    """A rule whose arguments are `weight`, `grad`, the states and the settings.

    A state in `per_row` is one number for a whole row. Any other argument is passed as None.
    """

    def __init__(
        self,
        rule: Callable[..., Any],
        states: tuple[str, ...],
        per_row: frozenset[str],
        settings: tuple[str, ...],
        maximize: bool = False,
    ) -> None:
        names = inspect.signature(rule).parameters
        self.held = ("weight", *states)
        if lacking := {"grad", *self.held} - set(names):
            raise TypeError(f"the rule has no argument named {', '.join(sorted(lacking))}")
        self._per_row = per_row
        self._settings = tuple(name for name in settings if name in names)
        absent = set(names) - {"grad", *self.held, *settings}

        @functools.wraps(rule)
        def ascend(grad: Any, **others: Any) -> None:
            rule(grad=-grad, **others)

        self.program = trace(ascend if maximize else rule, absent=absent)
        writes = self.program.writes
        if "weight" not in writes:
            raise TypeError("the rule never updates `weight`; assign to it, as in weight[:] = ...")
        self.reduces = any(map(_reduces, writes.values()))
        wide = {"grad", *self.held} - per_row
        for name in per_row.intersection(writes):
            if _varies_along_row(writes[name], wide):
                raise TypeError(f"{name} is one number per row, but the rule gives it a whole row")
        self._kernels: dict[tuple[int | None, np.dtype], Callable[..., None]] = {}

    def run(
        self,
        rows: Array,
        grads: Array,
        places: Mapping[str, tuple[Array, int]],
        settings: Mapping[str, float],
        threads: int,
        *,
        specialise: bool = True,
    ) -> None:
        """Update these distinct rows. `places` gives each state's matrix and first column.

        All matrices are contiguous and of one type. Without `specialise`, widths share a kernel.
        """
        width = grads.shape[1]
        known = width if self.reduces or (specialise and width <= MAX_LANES) else None
        if (known, grads.dtype) not in self._kernels:
            source = print_rule(self.program, grads.dtype.name) + self._print(known, grads.itemsize)
            self._kernels[known, grads.dtype] = load_source(source).update
        arrays, columns = zip(*(places[name] for name in self.held), strict=True)
        numbers = np.array([settings[name] for name in self._settings], grads.dtype)
        parallel.run(
            self._kernels[known, grads.dtype],
            len(rows),
            parallel.threads_for(grads.size * 2, threads),
            *(rows, grads, arrays, columns, numbers),
        )

    def _print(self, width: int | None, itemsize: int) -> str:
        prologue = [f"{name}_ = settings[{i}]" for i, name in enumerate(self._settings)]
        row = []
        for i, name in enumerate(self.held):
            matrix, count = f"arrays[{i}]", "1" if name in self._per_row else "min(width, 256)"
            row += [
                f"fetch({matrix}, ahead * {matrix}.shape[1] + columns[{i}], {count})",
                f"at{i} = row * {matrix}.shape[1] + columns[{i}]",
            ]
            if name in self._per_row:
                row += [f"{name}_ = simd.like(real(0), load({matrix}, at{i}, 1))"]
        if width is not None:
            row += self._print_block("0", width)
        else:
            # Each block stores the same new value of a per-row state, having read the old one.
            lanes = _LANES_OF_ANY_WIDTH
            row += [f"for column in range(0, width - {lanes - 1}, {lanes}):"]
            row += ["    " + line for line in self._print_block("column", lanes)]
            row += [f"for column in range(width - width % {lanes}, width):"]
            row += ["    " + line for line in self._print_block("column", 1)]
        return _KERNEL.format(
            width=width or "grads.shape[1]",
            ahead=min(max(2048 // ((width or 256) * itemsize), 2), 32),
            prologue="\n".join(" " * 4 + line for line in prologue),
            row="\n".join(" " * 8 + line for line in row),
        )

    def _print_block(self, column: str, lanes: int) -> list[str]:
        lines = [f"grad_ = load(grads, i * width + {column}, {lanes})"]
        for i, name in enumerate(self.held):
            if name not in self._per_row:
                lines += [f"{name}_ = load(arrays[{i}], at{i} + {column}, {lanes})"]
        lines += [f"new = rule({', '.join(name + '_' for name in self.program.arguments)})"]
        for number, name in enumerate(self.program.writes):
            if name in self._per_row:
                i = self.held.index(name)
                lines += [f"store(arrays[{i}], at{i}, simd.splat(new[{number}], 1))"]
            elif name in self.held:
                i = self.held.index(name)
                lines += [f"store(arrays[{i}], at{i} + {column}, new[{number}])"]
        return lines


update_for = functools.lru_cache(maxsize=256)(Update)


def _reduces(node: Node) -> bool:
    return node.operation in REDUCTIONS or any(map(_reduces, node.operands))


def _varies_along_row(node: Node, wide: set[str]) -> bool:
    if node.operation in REDUCTIONS:
        return False
    return node.value in wide or any(_varies_along_row(x, wide) for x in node.operands)
