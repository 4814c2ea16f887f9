"""An optimizer's rule as one Triton kernel over chosen rows."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from manyhot.fusion.expression import Node
from manyhot.fusion.plan import Plan, View, plan_loop
from manyhot.fusion.trace import Program
from manyhot.fusion.triton_loop import run_loop
from manyhot.table.cpu.update import Update
from manyhot.table.gpu.gradient import DeviceGradient
from manyhot.table.gpu.table import DeviceTable

# Any number of rows above one is planned alike.
_SOME_ROWS = 2


def update_table(
    update: Update,
    table: DeviceTable,
    gradient: DeviceGradient,
    columns: Mapping[str, str],
    settings: Mapping[str, float],
) -> None:
    """`columns` names the table's column for the weight and for each state."""
    memory, unit, places = table.pages.source(gradient.rows)
    spans = {name: table.columns[column] for name, column in columns.items()}
    arrays = {name: (memory[x.start :], x.stop - x.start, unit) for name, x in spans.items()}
    _run(update, arrays, places, gradient.values, settings)


def update_matrices(
    update: Update,
    matrices: Mapping[str, Tensor],
    rows: Tensor | None,
    grads: Tensor,
    settings: Mapping[str, float],
) -> None:
    """Update these distinct rows, or all, of the weight and its states, which are contiguous."""
    arrays = {name: (x, x.shape[1], x.shape[1]) for name, x in matrices.items()}
    _run(update, arrays, rows, grads.contiguous(), settings)


def _run(
    update: Update,
    arrays: Mapping[str, tuple[Tensor, int, int]],
    rows: Tensor | None,
    grads: Tensor,
    settings: Mapping[str, float],
) -> None:
    """Each array is its memory, its width and the stride of its rows."""
    count, width = grads.shape
    planned, picks = (count, None) if rows is None else (_SOME_ROWS, _SOME_ROWS)
    views = [(name, View((planned, x[1]), (x[2], 1), picks)) for name, x in arrays.items()]
    plan = _plan(update, (*views, ("grad", View((planned, width), (width, 1)))))
    if rows is not None:
        plan = dataclasses.replace(plan, sizes=(count, *plan.sizes[1:]))
    operands = plan.loop.operands
    memory = [grads if x.name == "grad" else arrays[x.name][0] for x in operands]
    indices = [rows for x in operands if rows is not None and x.index_axis is not None]
    real = np.float64 if arrays["weight"][0].dtype == torch.float64 else np.float32
    # Rounded as on the CPU, where Adam's 1 - beta and 1 - beta**step then agree.
    numbers = [float(real(settings[name])) for name in plan.loop.numbers]
    run_loop(plan, real.__name__, numbers, *memory, *indices)


@functools.lru_cache(maxsize=1024)
def _plan(update: Update, views: tuple[tuple[str, View], ...]) -> Plan:
    return plan_loop(_program(update), dict(views))


@functools.lru_cache(maxsize=256)
def _program(update: Update) -> Program:
    """What the rule writes to the weight and its states, each in that array's shape."""
    writes = {
        name: Node("assign", (node,), name)
        for name, node in update.program.writes.items()
        if name in update.held
    }
    return Program(update.program.arguments, writes)
