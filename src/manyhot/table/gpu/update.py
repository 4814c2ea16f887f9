"""An optimizer's rule as one Triton kernel over chosen rows."""

import functools
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from manyhot.fusion.triton_loop import run_loop
from manyhot.table.cpu.update import Update, plan_update
from manyhot.table.halves import NOISE_LEVELS, noise_for


def update_matrices(
    update: Update,
    matrices: Mapping[str, Tensor],
    rows: Tensor | None,
    grads: Tensor,
    settings: Mapping[str, float],
) -> None:
    """Update these distinct rows, or all, of the weight and its states, which are contiguous."""
    arrays = {name: (x, x.shape[1]) for name, x in matrices.items()}
    update_rows(update, arrays, rows, grads.contiguous(), settings)


def update_rows(
    update: Update,
    arrays: Mapping[str, tuple[Tensor, int]],
    rows: Tensor | None,
    grads: Tensor,
    settings: Mapping[str, float],
    noise_starts: Tensor | None = None,
) -> None:
    """As `Update.run`. Each array is its memory and the stride of its rows."""
    count, width = grads.shape
    strides = tuple(arrays[name][1] for name in update.arrays)
    plan = plan_update(update, width, strides, count if rows is None else None)
    operands = plan.loop.operands
    memory = [grads if x.name == "grad" else arrays[x.name][0] for x in operands]
    indices = [x for x in (rows, noise_starts) if x is not None]
    real = np.float64 if arrays["weight"][0].dtype == torch.float64 else np.float32
    # Rounded as on the CPU, where Adam's 1 - beta and 1 - beta**step then agree.
    numbers = [float(real(settings[name])) for name in plan.loop.numbers]
    length = None if rows is None else count
    run_loop(plan, real.__name__, numbers, *memory, *indices, length=length)


@functools.lru_cache(maxsize=64)
def noise_rows(width: int, device: torch.device) -> Tensor:
    """The CPU's noise, with a row for each place where it may start, to be loaded as vectors."""
    column = torch.from_numpy(noise_for(width)).flatten()
    return column.unfold(0, width, 1)[:NOISE_LEVELS].contiguous().to(device)
