"""An optimizer's rule on a GPU: in the kernels that add up a table's gradient, or as its own."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyhot.fusion.triton_loop import number_argument, run_loop
from manyhot.fusion.triton_rows import RowArray, printed_finish
from manyhot.kernels.gpu import sums
from manyhot.table.backend import RowGradient, Settings
from manyhot.table.cpu.update import NOISE, Update, plan_update
from manyhot.table.gpu.gradient import DeferredGradient
from manyhot.table.gpu.table import GpuTable
from manyhot.table.halves import NOISE_LEVELS, noise_for


def update_table(
    table: GpuTable,
    update: Update,
    gradient: RowGradient,
    columns: Mapping[str, str],
    settings: Settings,
) -> None:
    width = table.widths["weight"]
    terms = gradient.terms if isinstance(gradient, DeferredGradient) else None
    if width > sums.MOST_COLUMNS:
        terms = None
    keyed = terms or gradient
    is_placed = terms is not None and terms.paging is table.pages.paging
    places = terms.places if terms and is_placed else table.pages.locate(keyed.rows)
    memory, weights, *_ = table.new_row
    arguments: list[Any] = [places, memory]
    if table.half:
        update = update.rounded_to(table.half)
        noise = _noise_rows(width, table.device)
        arguments += [weights, noise, table.header.words, keyed.fields, keyed.ids]
    starts = tuple([(name, table.columns[column].start) for name, column in columns.items()])
    finish, numbers = _finish(update, starts, table.pages.unit, width, memory.dtype, terms is None)
    arguments += [number_argument(x) for x in _rounded(settings, numbers, memory.dtype)]
    if terms is None:
        sums.finish_each(gradient.values, finish, tuple(arguments))
    else:
        sums.add_up(terms.groups, terms.shares, memory, finish, tuple(arguments))


def update_matrices(
    update: Update,
    matrices: Mapping[str, Tensor],
    rows: Tensor | None,
    grads: Tensor,
    settings: Settings,
) -> None:
    """Update these distinct rows, or all, of the weight and its states, which are contiguous."""
    count, width = grads.shape
    strides = tuple(matrices[name].shape[1] for name in update.arrays)
    plan = plan_update(update, width, strides, count if rows is None else None)
    arrays = {**matrices, "grad": grads.contiguous()}
    memory = [arrays[operand.name] for operand in plan.loop.operands]
    dtype = matrices["weight"].dtype
    numbers = _rounded(settings, plan.loop.numbers, dtype)
    if rows is None:
        run_loop(plan, _real(dtype).__name__, numbers, *memory)
    else:
        run_loop(plan, _real(dtype).__name__, numbers, *memory, rows, length=count)


@functools.lru_cache(maxsize=256)
def _finish(
    update: Update,
    starts: tuple[tuple[str, int], ...],
    unit: int,
    width: int,
    dtype: torch.dtype,
    reads_grad: bool,
) -> tuple[Any, tuple[str, ...]]:
    """The rule for rows whose arrays have these `starts`, and the names of its numbers."""
    arrays = {
        name: RowArray(f"memory + place * {unit} + {start}", name in update.per_row)
        for name, start in starts
    }
    arguments = ["memory"]
    if NOISE in update.arrays:
        arguments += ["halves", "noise", "header", "fields", "ids"]
        arrays["weight"] = RowArray(f"halves + place * {2 * unit}")
        row = f"noise_row(header, fields + leader, ids + leader, live, {NOISE_LEVELS})"
        arrays[NOISE] = RowArray(f"noise + {row} * {width}")
    numbers = plan_update(update, width, (width,) * len(update.arrays), None).loop.numbers
    real = _real(dtype).__name__
    finish = printed_finish(
        update.stored, arrays, numbers, arguments, width=width, real=real, reads_grad=reads_grad
    )
    return finish, numbers


def _real(dtype: torch.dtype) -> type[np.float32 | np.float64]:
    return np.float64 if dtype == torch.float64 else np.float32


def _rounded(
    settings: Settings, names: tuple[str, ...], dtype: torch.dtype
) -> list[float | Tensor]:
    """These settings in the rule's type, so that Adam's 1 - beta and 1 - beta**step agree."""
    numbers = [settings[name] for name in names]
    return [x if isinstance(x, Tensor) else float(_real(dtype)(x)) for x in numbers]


# They are never dropped, since a captured graph may read them.
@functools.cache
def _noise_rows(width: int, device: torch.device) -> Tensor:
    """The CPU's noise, with a row for each place where it may start, to be loaded as vectors."""
    column = torch.from_numpy(noise_for(width)).flatten()
    return column.unfold(0, width, 1)[:NOISE_LEVELS].contiguous().to(device)
