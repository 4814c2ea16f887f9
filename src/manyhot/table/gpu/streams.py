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
