"""Which field and bag each ID of a batch is in, and its count for `stats`."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from manyhot.kernels.gpu.jit import blocks, inline, kernel, own_items, run
from manyhot.kernels.gpu.segments import row_of

# Keys' positions, and the cells that `find_distinct` has for them, are counted in 32 bits.
MAX_KEYS = 2**30
_BLOCK = 512
# Atomic additions to one address take turns, so a tally is kept many times over.
_MOST_STRIPES = 256
_MOST_COUNTERS = 2**16


class Keys(NamedTuple):
    """IDs in bags, from which their fields follow.

    An ID's bag is given in `bags`, or else by `offsets` of `length` bags, or else each bag has
    `length` IDs. A bag's column is `bag // stride % columns`, and its field is that column's entry
    in `numbers`, or the column itself. The padding ID is passed over, as are IDs beyond all bags.
    """

    ids: Tensor
    bags: Tensor | None
    offsets: Tensor | None
    length: int
    stride: int
    columns: int
    numbers: Tensor | None
    padding_id: int | None


# The members of `Keys` that a kernel is not compiled anew for. Triton would compile anew for those
# of a tuple, so kernels take them one by one.
VARYING = "length", "stride", "columns", "padding_id"


class Tally(NamedTuple):
    """Misses and hits, by stripe, for each of a table's `fields`, which rise."""

    fields: Tensor
    counts: Tensor

    @staticmethod
    def new(fields: Tensor) -> "Tally":
        stripes = max(min(_MOST_STRIPES, _MOST_COUNTERS // len(fields)), 1)
        return Tally(fields, fields.new_zeros(stripes, 2, len(fields), dtype=torch.int64))


def tally_arguments(tally: Tally | None) -> tuple[Tensor | None, Tensor | None, int, int]:
    """A tally as the arguments that `add_to_tally` takes."""
    if tally is None:
        return None, None, 0, 0
    stripes, _, fields = tally.counts.shape
    return tally.fields, tally.counts, stripes, fields


def listed(fields: Tensor | None, ids: Tensor, padding_id: int | None = None) -> Keys:
    """Keys that have a field each, or else are all of field 0."""
    columns = 1 if fields is None else torch.iinfo(torch.int32).max
    return Keys(ids, fields, None, 1, 1, columns, None, padding_id)


def with_bags(keys: Keys) -> Keys:
    """The same keys, with their bags looked up in the offsets once and for all."""
    if keys.offsets is None:
        return keys
    count = keys.ids.shape[0]
    bags = torch.empty_like(keys.ids, dtype=torch.int32)
    run(_number_bags, blocks(count, _BLOCK), bags, count, keys.offsets, keys.length, _BLOCK)
    return keys._replace(bags=bags, offsets=None)


@inline
def key_at(
    position: tl.tensor,
    live: tl.tensor,
    ids: tl.tensor,
    bags: tl.tensor,
    offsets: tl.tensor,
    length: tl.tensor,
    stride: tl.tensor,
    columns: tl.tensor,
    numbers: tl.tensor,
    padding_id: tl.tensor,
) -> tl.tensor:
    """The field and the ID at each position, and whether they are to be looked up."""
    id_ = tl.load(ids + position, live, 0)
    bag = bag_at(position, live, bags, offsets, length)
    wanted = live & (bag >= 0)
    field = bag // stride % columns
    if numbers is not None:
        field = tl.load(numbers + field, wanted, 0)
    if padding_id is not None:
        wanted &= id_ != padding_id
    return field, id_, wanted


@inline
def bag_at(
    position: tl.tensor, live: tl.tensor, bags: tl.tensor, offsets: tl.tensor, length: tl.tensor
) -> tl.tensor:
    """Each position's bag, or -1 beyond the last offset."""
    if bags is not None:
        bag = tl.load(bags + position, live, 0)
    elif offsets is not None:
        bag = row_of(offsets, length, position.to(tl.int32))
        bag = tl.where(position < tl.load(offsets + length), bag, -1)
    else:
        bag = position.to(tl.int32) // length
    return bag


@inline
def add_to_tally(
    position: tl.tensor,
    field: tl.tensor,
    is_hit: tl.tensor,
    times: tl.tensor,
    live: tl.tensor,
    known_fields: tl.tensor,
    tally: tl.tensor,
    stripes: tl.tensor,
    known: tl.tensor,
) -> None:
    if tally is not None:
        stripe = position.to(tl.int32) // known % stripes
        place = (stripe * 2 + is_hit.to(tl.int32)) * known + row_of(known_fields, known, field)
        tl.atomic_add(tally + place, times.to(tl.int64), live, sem="relaxed")


@kernel("count", "length")
def _number_bags(
    bags: tl.tensor, count: tl.tensor, offsets: tl.tensor, length: tl.tensor, size: tl.constexpr
) -> None:
    i = own_items(size)
    tl.store(bags + i, bag_at(i, i < count, None, offsets, length), i < count)
