"""What a table must know about the queues of work on its device."""

import torch
from torch import Tensor


def retire(*tensors: Tensor) -> None:
    """Call this before dropping memory that queued work may still use.

    Torch hands freed memory straight back to the stream that allocated it, which may not be the
    one that this work is queued on.
    """
    for tensor in tensors:
        if not tensor.is_cpu:
            tensor.record_stream(
                torch.get_device_module(tensor.device).current_stream(tensor.device)
            )


class Readback:
    """A few numbers on their way to the host. Work that is queued later does not delay them."""

    def __init__(self, numbers: Tensor) -> None:
        device = torch.get_device_module(numbers.device)
        # A copy to memory that is not pinned would wait.
        self._numbers = torch.empty_like(numbers, device="cpu", pin_memory=numbers.is_cuda)
        self._numbers.copy_(numbers, non_blocking=True)
        self._arrived = device.Event()
        self._arrived.record(device.current_stream(numbers.device))

    def wait(self) -> list[int]:
        self._arrived.synchronize()
        return self._numbers.tolist()
