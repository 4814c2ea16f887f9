"""The memory of this process, as Linux reports it."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path

_RESET_PEAK = "5"


def status_bytes(name: str) -> int:
    """`VmRSS` is what is resident now, and `VmHWM` its peak."""
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def extra_bytes(call: Callable[[], object]) -> int:
    """How far the call raises the resident memory, at its peak."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text(_RESET_PEAK)
    before = status_bytes("VmRSS")
    call()
    return status_bytes("VmHWM") - before
