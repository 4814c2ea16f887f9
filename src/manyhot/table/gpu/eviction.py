"""Which IDs a table on a GPU drops, and which keep their rows on it."""

import math

import torch
import triton.language as tl
from torch import Tensor

from manyhot.kernels.cpu.index import MAX_COUNT, MAX_SEEN
from manyhot.kernels.gpu.removal import list_cold
from manyhot.kernels.gpu.slots import ROW, SEEN, STEP, TAG
from manyhot.table.base import is_rare

# Slots lie in the order of their hashes, so the first ones are a fair sample.
_SAMPLED_SLOTS = 1 << 17
# A sample's threshold errs on the warm side by this many deviations.
_DEVIATIONS = 5


def member(slots: Tensor, half: tl.constexpr) -> Tensor:
    """A view of one of the slots' 32-bit members."""
    return slots.view(torch.int32)[:, half.value]


def of_kind(slots: Tensor, *, admitted: bool) -> Tensor:
    rows = member(slots, ROW)
    return (member(slots, TAG) != 0) & (rows >= 0 if admitted else rows < 0)


def in_field(slots: Tensor, field: int | None) -> Tensor:
    """Flags for the slots of this field, or of any."""
    tags = member(slots, TAG)
    return tags != 0 if field is None else tags == field + 1


def idle_or_rare(slots: Tensor, first_step: int, min_count: int) -> Tensor:
    """Flags for the slots last seen before `first_step`, or fewer than `min_count` times."""
    is_idle = _unsigned(slots, STEP) < max(first_step, 0)
    return is_idle | is_rare(_unsigned(slots, SEEN), min_count)


def coldest_places(slots: Tensor, admitted: bool, step: int, size: int, number: int) -> Tensor:
    """The places of the first `number` of the `size` such slots, by warmth, field and ID.

    Only the slots below a sample's threshold are sorted. If those are too few, all are.
    """
    sample = list_cold(slots[:_SAMPLED_SLOTS], admitted, step, math.inf, _SAMPLED_SLOTS).warmth
    expected = len(sample) * number / size
    rank = int(expected + _DEVIATIONS * math.sqrt(expected))
    warmest = float(sample.sort().values[rank]) if rank < len(sample) else math.inf
    places, warmth = list_cold(slots, admitted, step, warmest, size)
    if len(places) < number:
        places, warmth = list_cold(slots, admitted, step, math.inf, size)
    order = slots[:, 0][places].argsort()
    for key in (member(slots, TAG)[places], warmth):
        order = order[key[order].argsort(stable=True)]
    return places[order[:number]]


def misplaced(slots: Tensor, device_rows: int) -> tuple[Tensor, Tensor]:
    """The places of as many frequent IDs with rows from `device_rows` on, and rare ones before."""
    places = of_kind(slots, admitted=True).nonzero().flatten()
    is_on_device = member(slots, ROW)[places] < device_rows
    # Of two IDs that tie, the one on the device stays.
    merits = (member(slots, SEEN)[places] & MAX_SEEN).long() * 2 + is_on_device
    best = merits.topk(device_rows, sorted=False).indices
    is_frequent = torch.zeros_like(is_on_device).index_fill_(0, best, True)
    return places[is_frequent & ~is_on_device], places[is_on_device & ~is_frequent]


def _unsigned(slots: Tensor, half: tl.constexpr) -> Tensor:
    return member(slots, half).long() & MAX_COUNT
