"""Checks of arguments. A wrong type is a TypeError, a bad index an IndexError, else ValueError."""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from manyhot import bags
from manyhot.kernels.devices import is_capturing
from manyhot.kernels.tensors import as_array, is_plain
from manyhot.torch_internals import assert_in_graph, base_of, times_written

INDEX_TYPES = (torch.int32, torch.int64)
FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class _Checked(NamedTuple):
    """Offsets that have passed, for as long as their `state` stays, and their longest row."""

    state: tuple[int, ...]
    longest: int


# By the id of a tensor on a GPU, where each check would wait.
_checked: dict[int, _Checked] = {}


def check_tensor(
    name: str, x: object, dtypes: tuple[torch.dtype, ...] | None = None, axes: int | None = None
) -> None:
    """Raise unless `x` is such a dense tensor. It reads no values, so it can be traced."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} must be a dense tensor, neither sparse nor nested")
    if dtypes is not None and x.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {x.dtype}")
    if axes is not None and x.dim() != axes:
        raise ValueError(f"{name} must be {axes}-dimensional, but has shape {tuple(x.shape)}")


def check_offsets(name: str, offsets: Tensor, entries: int) -> None:
    """Raise unless the offsets rise from 0 to `entries`.

    On a GPU they are checked once until they change, and a CUDA graph asserts instead.
    """
    if not is_plain(offsets):
        bags.check_offsets(name, offsets, entries)
    elif offsets.is_cpu:
        # NumPy needs a tenth of the time that torch does.
        bags.check_offsets(name, as_array(offsets) if offsets.is_contiguous() else offsets, entries)
    elif is_capturing(offsets.device):
        _assert_offsets(name, offsets, offsets[-1] == entries)
    else:
        _check_once(name, offsets, entries)


def check_bags(offsets: Tensor, entries: int) -> int:
    """As `check_offsets`, for a table. Returns the length of the longest bag.

    In a CUDA graph that is a guess, and the bags may end before the entries do.
    """
    if not is_capturing(offsets.device):
        return _check_once("offsets", offsets, entries)
    _assert_offsets("offsets", offsets, offsets[-1] <= entries)
    return longest_row(offsets, entries)


def longest_row(offsets: Tensor, entries: int) -> int:
    """The longest row of a GPU's offsets at their last check, or else the most possible."""
    checked = _checked.get(id(base_of(offsets)))
    return entries if checked is None else checked.longest


def note_checked(offsets: Tensor, entries: int, longest: int) -> None:
    """Spare offsets on a GPU their check, since they were made of others that have passed."""
    # Nothing counts the writes to a tensor of inference mode, or those that NumPy makes.
    if offsets.is_cpu or not is_plain(offsets) or offsets.is_inference():
        return
    base = base_of(offsets)
    if id(base) not in _checked:
        weakref.finalize(base, _checked.pop, id(base))
    _checked[id(base)] = _Checked(_state(offsets, entries), longest)


def moved_offsets(offsets: Tensor, entries: int, device: torch.device) -> Tensor:
    """Offsets on this device. On their way to a GPU they are checked, where that costs no wait."""
    moved = offsets.to(device)
    if (
        offsets.is_cpu
        and not moved.is_cpu
        and not torch.compiler.is_compiling()
        and is_plain(offsets)
    ):
        note_checked(moved, entries, _check_once("offsets", offsets, entries))
    return moved


def _check_once(name: str, offsets: Tensor, entries: int) -> int:
    checked = _checked.get(id(base_of(offsets)))
    if checked and checked.state == _state(offsets, entries):
        return checked.longest
    longest = 0
    if len(offsets) > 1:
        # With the least offset at 0, no difference has overflowed.
        facts = offsets[0], offsets.min(), offsets[-1], *offsets.diff().aminmax()
        first, least, last, shortest, longest = torch.stack(facts).tolist()
    if len(offsets) <= 1 or first or least or last != entries or shortest < 0:
        bags.check_offsets(name, offsets, entries)
    note_checked(offsets, entries, longest)
    return longest


def _state(offsets: Tensor, entries: int) -> tuple[int, ...]:
    return offsets.data_ptr(), *offsets.shape, *offsets.stride(), times_written(offsets), entries


def _assert_offsets(name: str, offsets: Tensor, ends_well: Tensor) -> None:
    holds = (offsets[0] == 0) & ends_well & (offsets[1:] >= offsets[:-1]).all()
    assert_in_graph(holds, f"{name} must start at 0, never fall, and fit the entries")


def check_range(name: str, indices: Tensor, size: int | None) -> int:
    """Return the least size that holds the indices."""
    low, high = torch.stack(indices.aminmax()).tolist() if indices.numel() else (0, -1)
    if low < 0 or (size is not None and high >= size):
        limit = "below 0" if low < 0 else f"out of range for size {size}"
        raise IndexError(f"{name} holds {low if low < 0 else high}, which is {limit}")
    return high + 1
