"""When uncounted lookups last trained each ID. Their slots do not say, so that they can age."""

import numpy as np
import torch
from torch import Tensor

from manyhot.arrays import Array
from manyhot.kernels.cpu.hashing import GOLDEN
from manyhot.kernels.devices import is_capturing

_MULTIPLIER = int(GOLDEN.view(np.int64))
_FEWEST_BITS = 12
_NEVER = -1
# Steps are kept as int32.
_LAST_STEP = 2**31 - 1


class UncountedSteps:
    """A step for each of about as many buckets as the table has rows. `last_step` is the latest.

    IDs that share a bucket share its step, which can only put an unchanged row in a delta. A bucket
    is the high bits of a hash, so more buckets just split those that there are.
    """

    def __init__(self) -> None:
        self.last_step = _NEVER
        self._steps: Tensor | None = None
        self.is_captured = False

    @property
    def nbytes(self) -> int:
        return 0 if self._steps is None else self._steps.nbytes

    def note(self, ids: Tensor, step: int, rows: int) -> None:
        """Mark IDs as trained at this step, in a table of about so many `rows`."""
        if is_capturing(ids.device):
            # A graph's replays do not come here, so from now on any row may have changed.
            self.is_captured = True
        self.last_step = step = min(step, _LAST_STEP)
        if self.is_captured:
            return
        size = 1 << max(rows.bit_length(), _FEWEST_BITS)
        if self._steps is None:
            self._steps = torch.full((size,), _NEVER, dtype=torch.int32, device=ids.device)
        elif size > len(self._steps):
            self._steps = self._steps.repeat_interleave(size // len(self._steps))
        self._steps = self._steps.to(ids.device)
        self._steps.index_fill_(0, _buckets(ids, len(self._steps)), step)

    def since(self, step: int, ids: Array) -> Array:
        """Flags for the IDs that may have been trained at this step or later."""
        if self.is_captured or self._steps is None or self.last_step < step:
            return np.full(len(ids), self.is_captured)
        on_device = torch.from_numpy(np.ascontiguousarray(ids)).to(self._steps.device)
        return (self._steps[_buckets(on_device, len(self._steps))] >= step).numpy(force=True)


def _buckets(ids: Tensor, count: int) -> Tensor:
    bits = count.bit_length() - 1
    return ((ids * _MULTIPLIER) >> (64 - bits)) & (count - 1)
