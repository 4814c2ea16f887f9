"""Let a lookup that activation checkpointing repeats see what it saw the first time."""

from collections import deque

import torch

from manyhot.torch_internals import is_in_backward, next_node_number, running_node_number

_MAX_REMEMBERED = 4096


def is_replay() -> bool:
    """Checkpointing runs a forward pass again in the middle of backward."""
    return is_in_backward()


class LookupLog:
    """How many rows the table had after each lookup of this step.

    An ID that was waiting, and so read as zeros, may be admitted by a later lookup before
    backward. Its row then has a higher number than any that the first lookup could see.
    A lookup is known by a fingerprint of its IDs.
    """

    def __init__(self) -> None:
        self._entries: deque[tuple[object, int, int]] = deque(maxlen=_MAX_REMEMBERED)

    def add(self, fingerprint: object, next_row: int) -> None:
        # Reentrant checkpointing makes its node first, and then runs forward without gradients.
        node_number = next_node_number() - (not torch.is_grad_enabled())
        self._entries.append((fingerprint, node_number, next_row))

    def first_hidden_row(self, fingerprint: object) -> int | None:
        """From the last such lookup before the node whose backward is now running."""
        node = running_node_number()
        for logged, node_number, next_row in reversed(self._entries):
            if node is not None and node_number <= node and logged == fingerprint:
                return next_row
        return None

    def clear(self) -> None:
        self._entries.clear()
