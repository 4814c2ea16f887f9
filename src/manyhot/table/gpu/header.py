"""A table's sizes and clock, which lie on the device, and what the host knows of them."""

import weakref
from collections import deque

import torch
from torch import Tensor

from manyhot.kernels.devices import is_capturing
from manyhot.kernels.gpu import index
from manyhot.table.gpu.streams import Readback

# A graph does not keep the memory that it uses, and nothing tells when it has gone. So these few
# kilobytes of each captured table stay, and a stale graph finds a closed table there.
_KEPT_FOR_GRAPHS: dict[int, Tensor] = {}

_NO_ROOM = (
    "a CUDA graph met new IDs for which its table had no room, so they read as zeros and were not "
    "trained; call table.reserve with more rows before replaying it"
)
_STALE = (
    "a CUDA graph was replayed after its table had been loaded, moved or given new optimizer "
    "state, so it read zeros and trained nothing; capture it again"
)


class TableHeader:
    """The `words` that `kernels/gpu/index.py` describes.

    The sizes are sent back when the host will soon need them, so that it need not wait for them.
    The clock moves alike on both sides. Once a graph may run, the host reads all words anew.
    """

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.words = torch.zeros(index.HEADER_WORDS, dtype=torch.int64, device=device)
            self._sizes = self.words[: index.REFUSED.value + 1]
            self._clock = self.words[index.CLOCK.value]
        self.device = self.words.device
        self.is_captured = False
        # The closed words of this table that graphs may still use.
        self.closed: list[Tensor] = []
        self._known = [0] * index.HEADER_WORDS
        # The sizes that are on their way, each with the IDs of the lookups since the one before.
        self._underway: deque[tuple[Readback, int]] = deque()
        self._idle: list[Readback] = []
        self._ids_since_sent = 0

    def get(self, word: int) -> int:
        """The word as it is now. For a size, this waits for the last lookup."""
        if word <= index.REFUSED.value or self.is_captured:
            self.settle()
        return self._known[word]

    def set(self, word: int, value: int) -> None:
        self._known[word] = value
        self.words[word].fill_(value)

    def advance_clock(self) -> None:
        self._known[index.CLOCK.value] += 1
        self._clock.add_(1)

    def enter(self, *used: Tensor) -> bool:
        """Prepare a launch that reads the words and `used`. Returns whether a graph captures it."""
        if not is_capturing(self.device):
            if self.is_captured or self.closed:
                self.settle()
            return False
        if not self.is_captured:
            self.is_captured = True
            weakref.finalize(self, _close, self.words).atexit = False
        _KEPT_FOR_GRAPHS.update({id(x): x for x in (self.words, *used)})
        return True

    def note_lookup(self, new_ids: int, *, advances: bool) -> None:
        """Follow a lookup outside a graph that may have admitted this many IDs."""
        self._known[index.LOOKUPS.value] += advances
        self._ids_since_sent += new_ids

    def send_sizes(self) -> None:
        if self._ids_since_sent:
            readback = self._idle.pop() if self._idle else Readback(self._sizes)
            readback.start()
            self._underway.append((readback, self._ids_since_sent))
            self._ids_since_sent = 0

    def known_sizes(self) -> tuple[int, int, int]:
        """Slots and rows as they last arrived, and how many IDs may have come since."""
        unreported = self._ids_since_sent + sum([ids for _, ids in self._underway])
        return self._known[index.SLOTS_USED.value], self._known[index.ROWS_USED.value], unreported

    def receive(self, most_underway: float = float("inf")) -> None:
        """Take the sizes that have arrived, and wait for any beyond `most_underway`."""
        underway = self._underway
        while underway and (len(underway) > most_underway or underway[0][0].has_arrived()):
            numbers = underway[0][0].wait()
            self._known[: len(numbers)] = numbers
            self._idle.append(underway.popleft()[0])

    def settle(self) -> None:
        """Learn the sizes, and raise if an ID has been refused. A capture cannot wait for that."""
        is_behind = self._underway or self._ids_since_sent or self.is_captured or self.closed
        if not is_behind or is_capturing(self.device):
            return
        self.receive(0)
        if self.is_captured or self._ids_since_sent:
            self._known = self.words.tolist()
            self._ids_since_sent = 0
        for words in self.closed:
            if words[index.REFUSED.value]:
                words[index.REFUSED.value].zero_()
                raise RuntimeError(_STALE)
        if self._known[index.REFUSED.value]:
            self.set(index.REFUSED.value, 0)
            raise RuntimeError(_NO_ROOM)

    def close(self) -> list[Tensor]:
        """Cut graphs off from the table, and return what its next header must watch."""
        if not self.is_captured:
            return self.closed
        _close(self.words)
        return [*self.closed, self.words]

    def reopened(self) -> "TableHeader":
        """A header with the same words that no graph knows."""
        if not self.is_captured:
            return self
        self.settle()
        header = TableHeader(self.device)
        header.words.copy_(self.words)
        header._known = self._known
        header.closed = self.close()
        return header


def _close(words: Tensor) -> None:
    """Leave an empty index with no room in it."""
    closed = [0] * index.HEADER_WORDS
    closed[index.ADDRESS.value] = words[index.EMPTY_SLOT :].data_ptr()
    closed[index.CAPACITY.value] = closed[index.CLOSED.value] = 1
    for word, value in enumerate(closed):
        if word != index.REFUSED.value:
            words[word].fill_(value)
