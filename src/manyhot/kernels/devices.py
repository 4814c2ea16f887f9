"""Which kernels serve a device, and on how many threads."""

import os

import torch

from manyhot.kernels.compiler import parallel

_GPU_TYPE = "cuda"


def cpu_threads() -> int:
    """How many threads a kernel on the CPU may use."""
    return parallel.own_threads() or torch.get_num_threads()


def has_kernels(device: torch.device) -> bool:
    return device.type in ("cpu", _GPU_TYPE)


def is_capturing(device: torch.device) -> bool:
    """Whether work on this device goes into a CUDA graph, and so cannot be waited for."""
    if device.type != _GPU_TYPE:
        return False
    return bool(torch.get_device_module(device).is_current_stream_capturing())


def uses_triton(device: torch.device) -> bool:
    """Whether Triton's kernels serve this device, and not Numba's. Raises if neither can."""
    if not has_kernels(device):
        raise ValueError(f"manyhot has kernels for the CPU and for CUDA, but none for {device}")
    if device.type == _GPU_TYPE:
        return True
    backend = os.environ.get("MANYHOT_BACKEND") or "numba"
    if backend not in ("numba", "triton"):
        raise ValueError(f"MANYHOT_BACKEND must be numba or triton, not {backend!r}")
    if backend == "triton" and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError("on the CPU, MANYHOT_BACKEND=triton needs TRITON_INTERPRET=1")
    return backend == "triton"
