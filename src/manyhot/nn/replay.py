"""Let a lookup that activation checkpointing repeats see what it saw the first time."""

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from manyhot.table.backend import LocalLookup
from manyhot.table.base import BaseTable
from manyhot.torch_internals import (
    is_in_backward,
    is_in_custom_forward,
    next_node_number,
    running_node_number,
    saved_tensors_are_hooked,
)

# This bounds the log of a table that no optimizer steps, since only a step clears it.
_MAX_REMEMBERED = 4096
_ODD_MULTIPLIER = 0x2545F4914F6CDD1D


class _Logged(NamedTuple):
    """A lookup, the autograd node that came next, and the first row that it could not see."""

    fingerprint: tuple[int, Tensor]
    node_number: int
    next_row: int


class LookupLog:
    """How many rows a table had after each checkpointed lookup of this step.

    An ID that read as zeros may be admitted by a later lookup before backward. Its row then has
    a higher number than any that the first lookup could see.
    """

    def __init__(self) -> None:
        self._entries: deque[_Logged] = deque(maxlen=_MAX_REMEMBERED)

    def find_rows(
        self, lookup: LocalLookup, ids: Tensor, core: BaseTable, action: int, for_backward: bool
    ) -> None:
        """Find the rows of a lookup of these `ids`, or in a repeat those that it found before."""
        if is_in_backward():
            lookup.find_rows(action, for_backward=True)
            first_hidden = self._first_hidden_row(ids)
            if first_hidden is not None:
                lookup.hide_rows(first_hidden)
            return
        lookup.find_rows(action, for_backward=for_backward)
        # These are the marks of checkpointing with and without `use_reentrant`.
        if is_in_custom_forward() or saved_tensors_are_hooked():
            # The reentrant kind makes its node first, and then runs forward without gradients.
            node_number = next_node_number() - (not torch.is_grad_enabled())
            self._entries.append(_Logged(_fingerprint(ids), node_number, core.next_row))

    def clear(self) -> None:
        self._entries.clear()

    def _first_hidden_row(self, ids: Tensor) -> int | None:
        """From the last lookup of these IDs before the node whose backward is now running."""
        running = running_node_number()
        if running is None or not self._entries:
            return None
        fingerprint = _fingerprint(ids)
        for logged in reversed(self._entries):
            if logged.node_number <= running and logged.fingerprint == fingerprint:
                return logged.next_row
        return None


def _fingerprint(ids: Tensor) -> tuple[int, Tensor]:
    """The number of IDs and a hash of them, which stays on their device until it is compared."""
    bits = ids * _ODD_MULTIPLIER
    return ids.numel(), ((bits ^ (bits >> 32)) * _ODD_MULTIPLIER).sum()
