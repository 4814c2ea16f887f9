"""The rows of a table as buffers, found by operations that every runtime has."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from manyhot.arrays import Array
from manyhot.frozen.index import perfect_hash
from manyhot.nn.inputs import any_ids
from manyhot.nn.retrieval import ids_among, ids_by_query, query_matrix
from manyhot.nn.store import TableStore
from manyhot.table.snapshot import slots_in_order

# Rows are converted in pieces of about 16 MiB, so that the table is never copied in full width.
_NUMBERS_PER_PIECE = 1 << 22
_INT8_LEVELS = 127


class FrozenTable(nn.Module):
    """What `layer.table` is in a frozen model. It has `ids`, `contains`, `get` and `topk`.

    Its field i is the store's `fields[i]`. Rows are kept as `stored`, and read as `dtype`.
    `load_state_dict` takes another frozen table of its width and fields, with any number of rows.
    """

    fits_any_size = True
    # The ID at each place. Place 0 is that of all IDs without a row, and its row is zeros.
    keys: Tensor
    rows: Tensor
    scales: Tensor | None
    # The live table's number for each field, which in a collection stands for a feature's name.
    fields: Tensor
    # Each field's first place, and the end of the last.
    bounds: Tensor
    # The buckets of the fields' perfect hashes, and each field's first bucket and number of them.
    starts: Tensor
    moduli: Tensor
    first_buckets: Tensor
    bucket_counts: Tensor
    # Only its type counts. As a buffer, it follows `half()` and `float()` with the other layers.
    result: Tensor

    def __init__(self, store: TableStore, fields: Array, stored: torch.dtype | None) -> None:
        super().__init__()
        self.dim = store.dim
        self.register_buffer("result", torch.zeros((), dtype=store.dtype), persistent=False)
        self.padding_id = store.padding_id
        only = int(fields[0]) if len(fields) == 1 else None
        with store.lock:
            slots = slots_in_order(store.core, admitted=True, field=only)
            bounds = np.append(slots["tag"].searchsorted(fields + 1), len(slots))
            index, order = _index_of(slots["id"], bounds)
            rows, scales = _read_rows(store, slots[order], stored or self.dtype)
        self._hold(
            index | {"rows": rows, "scales": scales, "fields": torch.from_numpy(fields.copy())}
        )
        self.to(store.backend.device)
        self.register_load_state_dict_pre_hook(_make_room)  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if not hasattr(self, "moduli"):
            fields = torch.arange(len(self.bucket_counts), dtype=torch.int32)
            self._hold(_from_version_2(self.state_dict()) | {"fields": fields})
            self.to(self.rows.device)
            self.register_load_state_dict_pre_hook(_make_room)  # type: ignore[no-untyped-call]

    @property
    def device(self) -> torch.device:
        return self.keys.device

    @property
    def dtype(self) -> torch.dtype:
        return self.result.dtype

    @property
    def real(self) -> torch.dtype:
        """The type of the arithmetic."""
        return torch.float64 if self.dtype == torch.float64 else torch.float32

    def extra_repr(self) -> str:
        return f"{self._bounds[-1] - 1:,} rows of {self.dim}, {self.rows.dtype}"

    def ids(self, field: int = 0) -> Tensor:
        return self.keys[self._span(field)].sort().values

    def contains(self, ids: Any, field: int = 0) -> Tensor:
        flat, shape = any_ids(ids, self.device)
        return (self.find(flat, field) > 0).reshape(shape)

    def get(self, ids: Any, field: int = 0) -> Tensor:
        flat, shape = any_ids(ids, self.device)
        return self.read(self.find(flat, field)).to(self.dtype).reshape(*shape, self.dim)

    def topk(
        self, queries: Tensor, k: int, field: int = 0, *, without: Any = None, among: Any = None
    ) -> tuple[Tensor, Tensor]:
        """As a live table's, but all scores are held at once."""
        if torch.is_autocast_enabled(self.device.type):
            # Rounded scores would give other IDs than the live table does.
            with torch.autocast(self.device.type, enabled=False):
                return self.topk(queries, k, field, without=without, among=among)
        matrix = query_matrix(queries, self.dim, self.device).to(self.real)
        chosen: Tensor | slice = self._span(field)
        if among is not None:
            places = self.find(ids_among(among, self.device), field)
            flags = torch.zeros_like(self.keys).scatter(0, places, torch.ones_like(places))
            chosen = flags[1:].nonzero().flatten() + 1
        ids = self.keys[chosen]
        scores = matrix @ self.rows[chosen].to(self.real).T
        if self.scales is not None:
            scores = scores * self.scales[chosen]
        width = torch.sym_min(k, ids.shape[0])  # type: ignore[no-untyped-call]
        if without is None:
            best, columns = scores.topk(width)
            found = ids[columns]
        else:
            left_out = ids_by_query(without, tuple(queries.shape[:-1]), self.device)
            # All that is left out, but not among the columns, lands in a spare one.
            spare = ids.shape[0]
            numbers = torch.arange(spare, device=self.device)
            every_place = torch.arange(self.keys.shape[0], device=self.device)
            column_at = torch.full_like(self.keys, spare).scatter(0, every_place[chosen], numbers)
            targets = left_out.row_numbers(), column_at[self.find(left_out.values, field)]
            is_out = scores.new_zeros(scores.shape[0], spare + 1, dtype=torch.bool)
            is_out = is_out.index_put(targets, torch.ones_like(targets[1], dtype=torch.bool))
            best, columns = scores.masked_fill(is_out[:, :-1], -torch.inf).topk(width)
            found = ids[columns].masked_fill(is_out.gather(1, columns), self.padding_id or 0)
        return best.reshape(*queries.shape[:-1], width), found.reshape(*queries.shape[:-1], width)

    def find(self, ids: Tensor, fields: Tensor | int) -> Tensor:
        """Each ID's place, or 0. `fields` broadcasts against the IDs."""
        if isinstance(fields, int):
            self._span(fields)
        has_fields = len(self._bounds) > 2
        buckets = ids.remainder(self.bucket_counts[fields])
        if has_fields:
            buckets = buckets + self.first_buckets[fields]
        buckets = buckets.reshape(-1)
        flat = ids.reshape(-1)
        places = _take(self.starts, buckets) + flat.remainder(_take(self.moduli, buckets))
        # An unknown ID may lead past its bucket's places, even into those of another field.
        places = places.clamp(0, self._bounds[-1] - 1)
        places = (places * (_take(self.keys, places) == flat)).reshape(ids.shape)
        if not has_fields:
            return places
        return places * ((self.bounds[:-1][fields] <= places) & (places < self.bounds[1:][fields]))

    def read(self, places: Tensor) -> Tensor:
        """The rows at a vector of places, in the type of the arithmetic."""
        rows = self.rows.index_select(0, places).to(self.real)
        return rows if self.scales is None else rows * _take(self.scales, places)[:, None]

    def _hold(self, buffers: Mapping[str, Any]) -> None:
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)
        # A graph needs these as constants.
        self._bounds: list[int] = buffers["bounds"].tolist()

    def _span(self, field: int) -> slice:
        """The places of a field's IDs, or IndexError."""
        count = len(self._bounds) - 1
        if not 0 <= field < count:
            raise IndexError(f"field {field} is out of range: the table has {count}")
        return slice(self._bounds[field], self._bounds[field + 1])


def _take(vector: Tensor, places: Tensor) -> Tensor:
    """`vector[places]`. ONNX Runtime runs `gather` several times as quickly as `index_select`."""
    return vector.gather(0, places)


def _index_of(ids: Array, bounds: Array) -> tuple[dict[str, Tensor], Array]:
    """The buffers that find IDs, whose fields lie within these bounds, and the IDs' new order."""
    hashes = [perfect_hash(own) for own in np.split(ids, bounds[1:-1])]
    order = np.empty(len(ids), np.int64)
    starts = []
    for first, own in zip(bounds, hashes, strict=False):
        order[first + own.places] = first + np.arange(len(own.places))
        starts.append(1 + first + own.starts)
    counts = np.array([len(own.starts) for own in hashes])
    arrays = {
        "keys": np.append(0, ids[order]),
        "bounds": 1 + bounds,
        "starts": np.concatenate(starts).astype(np.int32),
        "moduli": np.concatenate([own.moduli for own in hashes]).astype(np.int32),
        "first_buckets": counts.cumsum() - counts,
        "bucket_counts": counts,
    }
    return {name: torch.from_numpy(array) for name, array in arrays.items()}, order


def _from_version_2(saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The buffers of a table that was frozen with sorted buckets, and a spare key at each end."""
    ids = saved["keys"].numpy(force=True)[1:-1]
    firsts = saved["starts"][saved["first_buckets"]].numpy(force=True) - 1
    index, order = _index_of(ids, np.append(firsts, len(ids)))
    places = torch.from_numpy(np.append(0, 1 + order))
    return index | {name: saved[name][places] for name in ("rows", "scales") if name in saved}


def _make_room(table: FrozenTable, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Give the buffers the sizes of those that are about to be copied in.

    What does not fit is left for torch to report.
    """
    present = table.state_dict()
    saved = {name: state[prefix + name] for name in present if prefix + name in state}
    if present.keys() - saved.keys() == {"bounds", "moduli", "fields"}:
        saved = _from_version_2(saved) | {"fields": table.fields}
        state.update({prefix + name: tensor for name, tensor in saved.items()})
    if "rows" in saved and saved["rows"].is_floating_point() != table.rows.is_floating_point():
        raise ValueError(f"{prefix}rows are {saved['rows'].dtype}; freeze with that dtype")
    if saved.keys() != present.keys():
        return
    if saved["fields"].tolist() != table.fields.tolist():
        raise ValueError(f"{prefix}rows are those of other fields, or of another feature")
    if saved["rows"].shape[1:] == (table.dim,):
        table._hold({name: x.to(present[name], copy=True) for name, x in saved.items()})


def _read_rows(
    store: TableStore, slots: Array, stored: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """A row of zeros and then the slots' rows. In int8, each has a scale."""
    rows = torch.zeros(len(slots) + 1, store.dim, dtype=stored, device="cpu")
    scales = (
        torch.zeros(len(rows), dtype=store.real, device="cpu") if stored == torch.int8 else None
    )
    length = _NUMBERS_PER_PIECE // store.dim + 1
    for start in range(0, len(slots), length):
        values = torch.from_numpy(store.core.read(slots[start : start + length], "weight"))
        piece = slice(start + 1, start + 1 + length)
        if scales is not None:
            scales[piece] = values.abs().amax(1) / _INT8_LEVELS
            values = (values / scales[piece, None]).nan_to_num(0, 0, 0).round()
            values = values.clamp(-_INT8_LEVELS, _INT8_LEVELS)
        rows[piece] = values
        if (values.isfinite() & ~rows[piece].isfinite()).any():
            raise ValueError(f"a row has a number beyond the range of {stored}")
    return rows, scales
