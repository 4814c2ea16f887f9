"""The one place that asks which device a table is on."""

import torch

from manyhot.kernels.devices import uses_triton
from manyhot.table.backend import Backend
from manyhot.table.cpu.backend import CpuBackend
from manyhot.table.cpu.table import Table


def backend_for(device: torch.device, contents: Table) -> Backend:
    """A back end on this device, which takes `contents` over or copies them."""
    if not uses_triton(device):
        return CpuBackend(contents)
    if contents.folder:
        raise ValueError(f"a table with storage= stays on the CPU, and cannot go to {device}")
    # This imports Triton, which a machine without a GPU need not have.
    from manyhot.table.gpu.backend import GpuBackend

    return GpuBackend(device, contents)
