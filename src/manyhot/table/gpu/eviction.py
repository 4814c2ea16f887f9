"""Which IDs a table on a GPU drops."""

import torch
from torch import Tensor

from manyhot.kernels.cpu.index import FADING_STEPS, GIVEN, GIVEN_WORTH, MAX_COUNT, MAX_SEEN
from manyhot.kernels.gpu.index import ROW, SEEN, STEP, TAG
from manyhot.table.base import is_rare


def member(slots: Tensor, half: int) -> Tensor:
    """A view of one of the slots' 32-bit members."""
    return slots.view(torch.int32)[:, half]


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


def coldest_places(slots: Tensor, admitted: bool, step: int, number: int) -> Tensor:
    """The places of the first `number` such slots by warmth at this step, field and ID."""
    places = of_kind(slots, admitted=admitted).nonzero().flatten()
    warmth = _warmth(slots[places], step)
    threshold = warmth.topk(number, largest=False, sorted=False).values.max()
    candidates = (warmth <= threshold).nonzero().flatten()
    places = places[candidates]
    warmth = warmth[candidates]
    order = slots[places, 0].argsort()
    for key in (member(slots, TAG)[places], warmth):
        order = order[key[order].argsort(stable=True)]
    return places[order[:number]]


def _warmth(slots: Tensor, step: int) -> Tensor:
    """The very numbers of the CPU's `list_warmth`."""
    counts = _unsigned(slots, SEEN)
    worth = (counts & MAX_SEEN) + (counts >= GIVEN) * GIVEN_WORTH
    age = (step + FADING_STEPS - _unsigned(slots, STEP)).double()
    return worth.clamp(min=1).double() / (age * age)


def _unsigned(slots: Tensor, half: int) -> Tensor:
    return member(slots, half).long() & MAX_COUNT
