"""Find the equal keys of a batch by a hash set of its own, without sorting or waiting.

A cell of the set holds a position in the batch, and no key. So a key is entered by one swap, and
whoever meets the cell compares keys in the input, which nothing changes. The cell ends with its
key's first position, whatever the order in which threads came.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from manyhot.kernels.gpu.hashing import key_bits
from manyhot.kernels.gpu.jit import any_of, blocks, kernel, own_items, run
from manyhot.kernels.gpu.keys import MAX_KEYS, VARYING, Keys, key_at

# The words before the cells. Later kernels count in them, and so need no launch to clear them.
COUNTERS = tl.constexpr(16)
# A block searches until its longest run ends, so a small one is quicker.
_SEARCH_BLOCK = 128
_BLOCK = 512


class Distinct(NamedTuple):
    """A batch's keys, each with a *leader*: the first position that has the same key.

    A position that is passed over has the batch's size for a leader. `counts` has each key's
    occurrences at its leader, and zeros elsewhere. `counters` has COUNTERS zeros, and then
    two spare words for each position.
    """

    fields: Tensor
    ids: Tensor
    leaders: Tensor
    counts: Tensor
    counters: Tensor

    def spread(self, values: Tensor, other: int) -> Tensor:
        """Give each position its leader's value, and `other` where it is passed over."""
        return torch.cat([values, values.new_full((1,), other)])[self.leaders.long()]


def find_distinct(keys: Keys) -> Distinct:
    ids = keys.ids
    count = ids.shape[0]
    if count > MAX_KEYS:
        raise ValueError(f"one lookup on a GPU takes at most {MAX_KEYS:,} IDs")
    cells = 1 << (2 * count - 1).bit_length()
    # A radix sort takes a pass for each byte.
    narrow = torch.int16 if count <= torch.iinfo(torch.int16).max else torch.int32
    found = Distinct(
        fields=torch.empty_like(ids, dtype=torch.int32),
        ids=torch.empty_like(ids),
        leaders=torch.empty_like(ids, dtype=narrow),
        counts=torch.empty_like(ids, dtype=torch.int32),
        counters=ids.new_zeros(COUNTERS.value + cells),
    )
    # Between the launches, `counts` has each position's cell, or -1 where it is passed over.
    written = found.fields, found.ids, found.counts, found.counters
    run(_enter, blocks(count, _SEARCH_BLOCK), *keys, count, *written, cells - 1, _SEARCH_BLOCK)
    run(_lead, blocks(count, _BLOCK), count, found.leaders, found.counts, found.counters, _BLOCK)
    return found


@kernel(*VARYING, "count", "last_cell")
def _enter(
    ids: tl.tensor,
    bags: tl.tensor,
    offsets: tl.tensor,
    length: tl.tensor,
    stride: tl.tensor,
    columns: tl.tensor,
    numbers: tl.tensor,
    padding_id: tl.tensor,
    count: tl.tensor,
    own_fields: tl.tensor,
    own_ids: tl.tensor,
    own_cells: tl.tensor,
    scratch: tl.tensor,
    last_cell: tl.tensor,
    size: tl.constexpr,
) -> None:
    """Enter each key in its cell, which has a mark, `count` less a position, and a counter."""
    marks = (scratch + COUNTERS).to(tl.pointer_type(tl.int32))
    i = own_items(size)
    field, id_, wanted = key_at(
        i, i < count, ids, bags, offsets, length, stride, columns, numbers, padding_id
    )
    own_mark = (count - i).to(tl.int32)
    cell = (key_bits(field, id_) >> 33).to(tl.int64) & last_cell
    met = own_mark * 0
    searching = wanted
    while any_of(searching):
        mark = tl.load(marks + 2 * cell, searching, 1)
        is_empty = searching & (mark == 0)
        if any_of(is_empty):
            # The swap has no mask. Idle lanes swap zero for zero, and spread out not to queue.
            target = marks + 2 * tl.where(is_empty, cell, i & last_cell)
            old = tl.atomic_cas(target, met * 0, tl.where(is_empty, own_mark, 0), sem="relaxed")
            mark = tl.where(is_empty, tl.where(old == 0, own_mark, old), mark)
        rival_field, rival_id, _ = key_at(
            count - mark, searching, ids, bags, offsets, length, stride, columns, numbers, None
        )
        met = tl.where(searching, mark, met)
        searching &= (rival_id != id_) | (rival_field != field)
        cell = tl.where(searching, (cell + 1) & last_cell, cell)
    tl.atomic_max(marks + 2 * cell, own_mark, wanted & (own_mark > met), sem="relaxed")
    tl.atomic_add(marks + 2 * cell + 1, 1, wanted, sem="relaxed")
    tl.store(own_fields + i, field, i < count)
    tl.store(own_ids + i, id_, i < count)
    tl.store(own_cells + i, tl.where(wanted, cell, -1).to(tl.int32), i < count)


@kernel("count")
def _lead(
    count: tl.tensor, leaders: tl.tensor, counts: tl.tensor, scratch: tl.tensor, size: tl.constexpr
) -> None:
    """Read each position's leader and count from its cell."""
    i = own_items(size)
    live = i < count
    own_cell = tl.load(counts + i, live, -1)
    cell = tl.load(scratch + COUNTERS + own_cell, own_cell >= 0, 0)
    leader = count - cell.to(tl.int32)
    tl.store(leaders + i, leader.to(leaders.dtype.element_ty), live)
    tl.store(counts + i, tl.where(leader == i, cell >> 32, 0).to(tl.int32), live)
