"""Which IDs a table on a GPU drops."""

import torch
from torch import Tensor

from manyhot.kernels.cpu.index import MAX_COUNT
from manyhot.kernels.gpu.index import ROW, SEEN, STEP, TAG


def member(slots: Tensor, half: int) -> Tensor:
    """A view of one of the slots' 32-bit members."""
    return slots.view(torch.int32)[:, half]


def of_kind(slots: Tensor, *, admitted: bool) -> Tensor:
    rows = member(slots, ROW)
    return (member(slots, TAG) != 0) & (rows >= 0 if admitted else rows < 0)


def idle_or_rare(slots: Tensor, first_step: int, min_count: int) -> Tensor:
    """Flags for the slots last seen before `first_step`, or fewer than `min_count` times."""
    is_idle = _unsigned(slots, STEP) < max(first_step, 0)
    return is_idle | (_unsigned(slots, SEEN) < min(min_count, MAX_COUNT + 1))


def coldest_places(slots: Tensor, admitted: bool, number: int) -> Tensor:
    """The places of the first `number` such slots by last step, count, field and ID."""
    places = of_kind(slots, admitted=admitted).nonzero().flatten()
    # The word that holds step and count, with its top bit flipped to compare as unsigned.
    warmth = slots[places, 2] ^ -(2**63)
    threshold = warmth.topk(number, largest=False, sorted=False).values.max()
    candidates = (warmth <= threshold).nonzero().flatten()
    places, warmth = places[candidates], warmth[candidates]
    order = slots[places, 0].argsort()
    for key in (member(slots, TAG)[places], warmth):
        order = order[key[order].argsort(stable=True)]
    return places[order[:number]]


def _unsigned(slots: Tensor, half: int) -> Tensor:
    return member(slots, half).long() & MAX_COUNT
