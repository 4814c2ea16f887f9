"""Let a lookup that activation checkpointing repeats see what it saw the first time."""

from collections import deque

import torch

_MAX_REMEMBERED = 4096


def is_replay() -> bool:
    """Checkpointing runs a forward pass again in the middle of backward."""
    return torch._C._current_graph_task_id() != -1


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
        node_number = torch._C._autograd._get_sequence_nr() - (not torch.is_grad_enabled())
        self._entries.append((fingerprint, node_number, next_row))

    def first_hidden_row(self, fingerprint: object) -> int | None:
        """From the last such lookup before the node whose backward is now running."""
        node = torch._C._current_autograd_node()
        for logged, node_number, next_row in reversed(self._entries):
            if node is not None and node_number <= node._sequence_nr() and logged == fingerprint:
                return next_row
        return None

    def clear(self) -> None:
        self._entries.clear()
