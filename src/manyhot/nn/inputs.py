"""Check what users pass to a table, and turn it into plain vectors.

Frozen layers are traced through here, so sizes come from `shape`: `len` would fix them in a graph.
"""

import math
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from manyhot.bags import check_mode
from manyhot.data.kernels.values import EMPTY_ID
from manyhot.ops.arguments import as_int64, signed_bits
from manyhot.ragged import Ragged
from manyhot.ragged.checks import check_tensor
from manyhot.table.backend import BaggedIds
from manyhot.table.cpu.bags import find_distinct, uneven_bags

_SIGNED = (torch.int64, torch.int32, torch.int16, torch.int8)
_INTEGERS = (*_SIGNED, torch.uint64, torch.uint32, torch.uint16, torch.uint8)
# What `hash_ids` gives a missing value.
_MISSING_ID = int(EMPTY_ID.view(np.int64))


class TableSettings(Protocol):
    """What the input must fit, in a live table or a frozen one."""

    @property
    def device(self) -> torch.device: ...

    @property
    def padding_id(self) -> int | None: ...


class ListedIds(Ragged):
    """IDs on the CPU, of shape (batch, fields), whose distinct ones are found once for all tables.

    They must not change afterwards.
    """

    def __init__(self, values: Tensor, offsets: Tensor, shape: tuple[int, int]) -> None:
        super().__init__(values, offsets, shape)
        bags = uneven_bags(offsets.numpy(), shape[1], len(values))
        self.distinct = find_distinct(values.numpy(), bags, threads=1)


def integers(name: str, tensor: Any, device: torch.device) -> Tensor:
    """A tensor's integers as a contiguous int64 vector."""
    _check_tensor_on(name, tensor, device)
    if tensor.dtype not in _INTEGERS:
        raise TypeError(f"{name} must be integers, not {tensor.dtype}")
    return as_int64(tensor).ravel()


def any_ids(ids: Any, device: torch.device) -> tuple[Tensor, tuple[int, ...]]:
    """IDs from a tensor, an array, a number or nested lists: flat, on `device`, and their shape."""
    if isinstance(ids, Tensor):
        return integers("IDs", ids.to(device) if ids.is_cpu else ids, device), tuple(ids.shape)
    array = np.asarray(ids)
    if array.dtype.kind not in "iu":
        if isinstance(ids, np.ndarray):
            raise TypeError(f"IDs must be integers, not {array.dtype}")
        # NumPy takes a list for floats if it is empty, or mixes negative and huge integers.
        values = [signed_bits("an ID", x) for x in np.asarray(ids, object).flat]
        array = np.array(values, np.int64).reshape(array.shape)
    return torch.from_numpy(array.astype(np.int64).reshape(-1)).to(device), array.shape


def flat_ids(input: Tensor, fields: int | None, table: TableSettings) -> Tensor:
    """A layer's IDs as a vector, with the zeros of `Ragged.to_padded` as the padding of hashed IDs.

    No value hashes to 0, so it is free to be padding in a table that pads with missing values.
    Input without an axis of length has not been padded.
    """
    ids = integers("IDs", input, table.device)
    if table.padding_id != _MISSING_ID or input.dtype != torch.int64:
        return ids
    has_length = input.dim() > (1 if fields is None else 2)
    return ids.masked_fill(ids == 0, _MISSING_ID) if has_length else ids


def single_ids(input: Tensor | Ragged, fields: int | None, table: TableSettings) -> BaggedIds:
    """A lookup that gives one row for each ID."""
    if isinstance(input, Ragged):
        bagged = _ragged(input, fields, table.device)
        return replace(bagged, shape=(bagged.ids.shape[0],))
    ids = flat_ids(input, fields, table)
    shape = tuple(input.shape)
    if fields is None:
        return BaggedIds(ids, shape, samples=ids.shape[0], fields=1, length=1)
    if len(shape) < 2 or shape[1] != fields:
        raise ValueError(f"with fields={fields}, IDs need shape (batch, {fields}), not {shape}")
    return BaggedIds(ids, shape, shape[0], fields, length=math.prod(shape[2:]))


def bagged_ids(
    input: Tensor | Ragged,
    offsets: Tensor | None,
    fields: int | None,
    include_last_offset: bool,
    table: TableSettings,
) -> BaggedIds:
    """A lookup that gives one row for each bag."""
    if isinstance(input, Ragged):
        if offsets is not None:
            raise ValueError("a Ragged has its own offsets; pass no others")
        return _ragged(input, fields, table.device)
    ids = flat_ids(input, fields, table)
    shape = tuple(input.shape)
    if fields is not None:
        if len(shape) != 3 or shape[1] != fields or offsets is not None:
            raise ValueError(
                f"with fields={fields}, pass IDs of shape (batch, {fields}, length) or a Ragged of "
                f"shape (batch, {fields}), and no offsets; got IDs of shape {shape}"
            )
        return BaggedIds(ids, shape[:2], shape[0], fields, length=shape[2])
    if len(shape) == 2 and offsets is None:
        return BaggedIds(ids, shape[:1], shape[0], fields=1, length=shape[1])
    if len(shape) != 1 or offsets is None:
        raise ValueError(
            "pass IDs of shape (batch, length) alone, or a vector of IDs with offsets; "
            f"got IDs of shape {shape} {'without' if offsets is None else 'with'} offsets"
        )
    bounds = integers("offsets", offsets, table.device)
    if not include_last_offset:
        bounds = torch.cat([bounds, bounds.new_full((1,), ids.shape[0])])
    if offsets.dim() != 1 or bounds.shape[0] == 0:
        raise ValueError(f"offsets must be a vector of bags' starts, not of shape {offsets.shape}")
    samples = bounds.shape[0] - 1
    return BaggedIds(ids, (samples,), samples, fields=1, offsets=bounds)


def sample_weights(
    weights: Tensor | Ragged | None, input: Tensor | Ragged, mode: str | None
) -> Tensor | None:
    """Any weights as a vector, one for each of the checked IDs in `input`."""
    if weights is None:
        return None
    if mode is None:
        raise ValueError("weights need sum, mean or sqrtn, but it is not pooled")
    check_mode(mode, weighted=True)
    device = input.device
    if isinstance(weights, Ragged):
        if not isinstance(input, Ragged):
            raise ValueError("per_sample_weights must have the same offsets as the IDs")
        _check_tensor_on("per_sample_weights", weights.offsets, device)
        if weights.offsets is not input.offsets:
            input.reshape(-1).check_same_rows(weights.reshape(-1))
        weights = weights.values
    _check_tensor_on("per_sample_weights", weights, device)
    if not weights.is_floating_point():
        raise TypeError(f"per_sample_weights must be floats, not {weights.dtype}")
    shape = (input.values if isinstance(input, Ragged) else input).shape
    if weights.shape != shape:
        raise ValueError(
            f"per_sample_weights has shape {tuple(weights.shape)}, but the IDs have {tuple(shape)}"
        )
    return weights.reshape(-1)


def _ragged(input: Ragged, fields: int | None, device: torch.device) -> BaggedIds:
    ids = integers("IDs", input.values, device)
    offsets = integers("offsets", input.offsets, device)
    shape = tuple(input.shape)
    if input.values.dim() != 1 or offsets.shape[0] != math.prod(shape) + 1:
        raise ValueError("a Ragged of IDs needs a vector of values, and offsets that fit its shape")
    if fields is not None and (len(shape) != 2 or shape[1] != fields):
        raise ValueError(
            f"with fields={fields}, a Ragged needs shape (batch, {fields}), not {shape}"
        )
    samples = (offsets.shape[0] - 1) // (fields or 1)
    distinct = input.distinct if isinstance(input, ListedIds) and fields else None
    return BaggedIds(ids, shape, samples, fields or 1, offsets=offsets, distinct=distinct)


def _check_tensor_on(name: str, tensor: Any, device: torch.device) -> None:
    check_tensor(name, tensor)
    if tensor.device != device:
        raise ValueError(f"the table is on {device}, but {name} are on {tensor.device}")
