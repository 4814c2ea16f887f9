"""An optimizer's rule as one kernel over chosen rows."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.fusion.expression import REDUCTIONS, Node
from manyhot.fusion.numba_loop import NumbaLoop
from manyhot.fusion.plan import Plan, View, plan_loop
from manyhot.fusion.trace import Program, trace
from manyhot.table.cpu.pooling import MAX_LANES

# Any number of picked rows above one is planned alike.
_SOME_ROWS = 2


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
        self.per_row = per_row
        absent = set(names) - {"grad", *self.held, *settings}

        @functools.wraps(rule)
        def ascend(grad: Any, **others: Any) -> None:
            rule(grad=-grad, **others)

        self.program = trace(ascend if maximize else rule, absent=absent)
        writes = self.program.writes
        if "weight" not in writes:
            raise TypeError("the rule never updates `weight`; assign to it, as in weight[:] = ...")
        self.reduces = self.program.reduces()
        wide = {"grad", *self.held} - per_row
        for name in per_row.intersection(writes):
            if _varies_along_row(writes[name], wide):
                raise TypeError(f"{name} is one number per row, but the rule gives it a whole row")
        # Each write takes the shape of its array. What the rule does to `grad` is not kept.
        kept = {name: Node("assign", (writes[name],), name) for name in writes if name in self.held}
        self.stored = Program(self.program.arguments, kept)

    def run(
        self,
        rows: Array | None,
        grads: Array,
        places: Mapping[str, tuple[Array, int]],
        settings: Mapping[str, float],
        threads: int,
        *,
        specialise: bool = True,
    ) -> None:
        """Update these distinct rows, or all. `places` has each state's matrix and first column.

        All matrices are contiguous and of one type. Without `specialise`, widths share a kernel.
        """
        count, width = grads.shape
        strides = tuple([places[name][0].shape[1] for name in self.held])
        whole_rows = self.reduces or (specialise and width <= MAX_LANES)
        planned = count if rows is None else None
        loop = _loop(self, width, strides, planned, grads.dtype, whole_rows)
        arrays = []
        for name in loop.array_names:
            matrix, column = (grads, 0) if name == "grad" else places[name]
            arrays.append(matrix.ravel()[column:])
        numbers = [settings[name] for name in loop.number_names]
        if rows is None:
            loop.run(numbers, arrays, threads)
        else:
            loop.run(numbers, [*arrays, rows], threads, count)


update_for = functools.lru_cache(maxsize=256)(Update)


@functools.lru_cache(maxsize=1024)
def plan_update(update: Update, width: int, strides: tuple[int, ...], count: int | None) -> Plan:
    """The loop over `count` rows, or with None over any rows that indices pick.

    `strides` are those of the rows of `update.held`.
    """
    picks = _SOME_ROWS if count is None else None
    length = _SOME_ROWS if count is None else count
    views = {"grad": View((length, width), (width, 1))}
    for name, stride in zip(update.held, strides, strict=True):
        shape = (length, 1 if name in update.per_row else width)
        views[name] = View(shape, (stride, 1), picks)
    return plan_loop(update.stored, views)


@functools.lru_cache(maxsize=1024)
def _loop(
    update: Update,
    width: int,
    strides: tuple[int, ...],
    count: int | None,
    dtype: np.dtype,
    whole_rows: bool,
) -> NumbaLoop:
    plan = plan_update(update, width, strides, count)
    return NumbaLoop(plan, dtype.name, number_dtype=dtype.name, whole_rows=whole_rows)


def _varies_along_row(node: Node, wide: set[str]) -> bool:
    if node.operation in REDUCTIONS:
        return False
    return node.value in wide or any(_varies_along_row(x, wide) for x in node.operands)
