"""What a table must know about the queues of work on its device."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

_Result = TypeVar("_Result")


def retire(*tensors: Tensor) -> None:
    """Keep memory that is about to be dropped for the work that is queued.

    Torch hands freed memory straight back to the stream that allocated it, which may not be the
    one that this work is queued on.
    """
    for tensor in tensors:
        if not tensor.is_cpu:
            tensor.record_stream(_current_stream(tensor.device))


class Readback:
    """Brings a few numbers to the host, again and again. Later work does not delay them."""

    def __init__(self, numbers: Tensor) -> None:
        self._numbers = numbers
        with torch.inference_mode(False):
            # A copy to memory that is not pinned would wait.
            self._copy = torch.empty_like(numbers, device="cpu", pin_memory=numbers.is_cuda)
        self._arrived = torch.get_device_module(numbers.device).Event()

    def start(self) -> None:
        self._copy.copy_(self._numbers, non_blocking=True)
        self._arrived.record(_current_stream(self._numbers.device))

    def has_arrived(self) -> bool:
        return bool(self._arrived.query())

    def wait(self) -> list[int]:
        if not self.has_arrived():
            self._arrived.synchronize()
        return self._copy.tolist()


class Branch:
    """A second stream on a CUDA device, which starts from the work that is queued so far."""

    def __init__(self, device: torch.device) -> None:
        self._main = _current_stream(device)
        self._side = _stream_beside(self._main)
        self._side.wait_stream(self._main)

    def run(self, work: Callable[[], _Result]) -> _Result:
        """Queue `work` there. What the first stream is given afterwards waits for it."""
        with torch.cuda.stream(self._side):
            result = work()
        self._main.wait_stream(self._side)
        return result


def _current_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).current_stream(device)


# With one for each stream, its freed memory is used again only after that stream's work on it.
@functools.cache
def _stream_beside(stream: torch.cuda.Stream) -> Any:
    return torch.cuda.Stream(stream.device, priority=-1)  # type: ignore[no-untyped-call]
