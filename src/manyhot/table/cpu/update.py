"""An optimizer's rule as one kernel over chosen rows."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.fusion.expression import Node
from manyhot.fusion.numba_loop import NumbaLoop
from manyhot.fusion.plan import LoopPlan, View, plan_loop, varying_nodes
from manyhot.fusion.trace import Program, in_order, trace
from manyhot.table.cpu.pooling import MAX_LANES
from manyhot.table.halves import Half

# Any number of picked rows above one is planned alike.
_SOME_ROWS = 2
# The name of the array that rounds halves, which no rule's own argument is likely to have.
NOISE = "rounding_noise"


class Update:
    """A rule whose arguments are `weight`, `grad`, the states and the settings.

    A state in `per_row` is one number for a whole row. Any other argument is passed as None.
    With a `half`, the new weight is rounded to it by a further array, NOISE.
    """

    def __init__(
        self,
        rule: Callable[..., Any],
        states: tuple[str, ...],
        per_row: frozenset[str],
        settings: tuple[str, ...],
        maximize: bool = False,
        half: Half | None = None,
    ) -> None:
        self._terms = rule, states, per_row, settings, maximize
        names = inspect.signature(rule).parameters
        self.held = ("weight", *states)
        if lacking := {"grad", *self.held} - set(names):
            raise TypeError(f"the rule has no argument named {', '.join(sorted(lacking))}")
        self.per_row = per_row
        absent = set(names) - {"grad", *self.held, *settings}

        self.arrays = (*self.held, NOISE) if half else self.held

        def whole_rule(grad: Any, **others: Any) -> None:
            noise = others.pop(NOISE, None)
            rule(grad=-grad if maximize else grad, **others)
            if half:
                others["weight"][:] = half.round_by_chance(others["weight"], noise)

        kind = inspect.Parameter.KEYWORD_ONLY
        parameters = [inspect.Parameter(name, kind) for name in (*names, NOISE)]
        whole_rule.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        self.program = trace(whole_rule, absent=absent if half else {*absent, NOISE})
        writes = self.program.writes
        if "weight" not in writes:
            raise TypeError("the rule never updates `weight`; assign to it, as in weight[:] = ...")
        self.reduces = self.program.reduces()
        singles = {*settings, *per_row}
        varying = varying_nodes(in_order(writes.values()), singles, by_row=True)
        for name in per_row.intersection(writes):
            if writes[name] in varying:
                raise TypeError(f"{name} is one number per row, but the rule gives it a whole row")
        # Each write takes the shape of its array. What the rule does to `grad` is not kept.
        kept = {name: Node("assign", (writes[name],), name) for name in writes if name in self.held}
        self.stored = Program(self.program.arguments, kept)

    def rounded_to(self, half: Half) -> "Update":
        return update_for(*self._terms, half)

    def run(
        self,
        rows: Array | None,
        grads: Array,
        places: Mapping[str, tuple[Array, int]],
        settings: Mapping[str, float],
        threads: int,
        *,
        specialise: bool = True,
        noise_starts: Array | None = None,
    ) -> None:
        """Update these distinct rows, or all. `places` has each state's matrix and first column.

        All matrices are contiguous. Without `specialise`, widths share a kernel. `noise_starts`
        has the place of each row's noise.
        """
        count, width = grads.shape
        strides = tuple([places[name][0].shape[1] for name in self.arrays])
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
            indices = [rows] if noise_starts is None else [rows, noise_starts]
            loop.run(numbers, [*arrays, *indices], threads, count)


update_for = functools.lru_cache(maxsize=256)(Update)


@functools.lru_cache(maxsize=1024)
def plan_update(
    update: Update, width: int, strides: tuple[int, ...], count: int | None
) -> LoopPlan:
    """The loop over `count` rows, or with None over any rows that indices pick.

    `strides` are those of the rows of `update.arrays`.
    """
    picks = _SOME_ROWS if count is None else None
    length = _SOME_ROWS if count is None else count
    views = {"grad": View((length, width), (width, 1))}
    for name, stride in zip(update.arrays, strides, strict=True):
        shape = (length, 1 if name in update.per_row else width)
        views[name] = View(shape, (stride, 1), picks, index_number=int(name == NOISE))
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
