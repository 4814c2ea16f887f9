"""Move an index's IDs to their new places, once its memory has been lengthened."""

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import lowest_bit
from manyhot.kernels.cpu.index import home

# So many slots stay in the cache while they are moved.
_PIECE = 1 << 11
_WORD_BITS = 64
_ONE, _ALL = np.uint64(1), ~np.uint64(0)


def all_vacant(length: int) -> Array:
    """A set bit for each of so many slots."""
    words, rest = divmod(length, _WORD_BITS)
    vacant = np.full(words + 1, _ALL)
    vacant[-1] = (1 << rest) - 1
    return vacant


@kernel
def spread(slots: Array, old_length: int, vacant: Array, first_piece: Array, piece: Array) -> None:
    """A home only rises with the length.

    So if pieces are cut at empty slots and moved from the end back, none lands on one that has yet
    to move. The first piece may hold IDs that wrapped round, and may get such IDs, so it is taken
    out before the others and put back after them. Both are working space, as long as the old
    index, of which only the start is touched. `vacant` comes from `all_vacant`.
    """
    first_end = min(_PIECE, old_length)
    while first_end < old_length and slots[first_end]["tag"] != 0:
        first_end += 1
    first_size = _take_out(slots[:first_end], first_piece)
    end = old_length
    while end > first_end:
        start = max(end - _PIECE, first_end)
        while slots[start]["tag"] != 0:
            start -= 1
        _put_back(piece[: _take_out(slots[start:end], piece)], slots, vacant)
        end = start
    _put_back(first_piece[:first_size], slots, vacant)


@inline
def _take_out(slots: Array, used: Array) -> int:
    """Move the used slots to `used`, and return their number."""
    size = 0
    for i in range(len(slots)):
        slot = slots[i]
        used[np.uint64(size)] = slot
        size += slot["tag"] != 0
        slot["id"] = slot["tag"] = slot["row"] = slot["count"] = slot["step"] = 0
    return size


@inline
def _put_back(used: Array, slots: Array, vacant: Array) -> None:
    """One word of `vacant` answers for many slots, where probing would mispredict its branches."""
    word_bits = np.uint64(_WORD_BITS)
    for i in range(len(used)):
        start = np.uint64(home(used[i]["tag"] - 1, used[i]["id"], len(slots)))
        word = start // word_bits
        free = vacant[word] & (_ALL << (start % word_bits))
        while not free:
            word = (word + _ONE) % np.uint64(len(vacant))
            free = vacant[word]
        bit = np.uint64(lowest_bit(free))
        vacant[word] ^= _ONE << bit
        slots[word * word_bits + bit] = used[i]
