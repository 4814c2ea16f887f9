"""Check a batch of named features, and join those of one table into one lookup."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from manyhot.nn.inputs import TableSettings, bagged_ids, flat_ids, sample_weights
from manyhot.ragged import Ragged
from manyhot.ragged.checks import check_offsets, longest_row, note_checked
from manyhot.table.backend import BaggedIds

Features = Mapping[str, Tensor | Ragged]
# How all features are pooled, or some by name. None gives a row for each ID.
Mode = str | None | Mapping[str, str | None]


class Feature(NamedTuple):
    """One feature's bags, the weight of each of its IDs, its mode, and the IDs as they came."""

    bagged: BaggedIds
    weights: Tensor | None
    mode: str | None
    given: Tensor | Ragged

    def arranged(self, rows: Tensor) -> Tensor | Ragged:
        """A row for each ID, in the form of the IDs."""
        if isinstance(self.given, Ragged):
            return self.given.with_values(rows).reshape(-1)
        return rows.reshape(*self.given.shape, rows.shape[-1])


def mode_of(mode: Mode, feature: str) -> str | None:
    return mode if mode is None or isinstance(mode, str) else mode.get(feature, "sum")


def read_features(
    features: Any,
    weights: Features | None,
    tables: Mapping[str, TableSettings],
    mode: Mode,
    *,
    partial: bool,
) -> dict[str, Feature]:
    """The checked features of a batch, in the order of their `tables`."""
    ids, weights = _by_name(features, weights, mode)
    _check_names(ids, weights, list(tables), partial=partial)
    given = {}
    for name, table in tables.items():
        if name in ids:
            try:
                given[name] = _read_feature(
                    ids[name], weights.get(name), mode_of(mode, name), table
                )
            except (TypeError, ValueError) as error:
                raise type(error)(f"feature {name!r}: {error}") from None
    sizes = [feature.bagged.samples for feature in given.values()]
    if any(size != sizes[0] for size in sizes):
        by_name = dict(zip(given, sizes, strict=True))
        raise ValueError(f"the features must have one batch size, but have {by_name}")
    return given


def _by_name(features: Any, weights: Features | None, mode: Mode) -> tuple[Features, Features]:
    """The IDs and the weights of a dict of features, or of TorchRec's KeyedJaggedTensor."""
    if isinstance(features, Mapping):
        return features, {} if weights is None else weights
    if not hasattr(features, "offset_per_key"):
        raise TypeError(
            f"pass a dict of features or a KeyedJaggedTensor, not {type(features).__name__}"
        )
    if weights is not None:
        raise ValueError("a KeyedJaggedTensor brings its own weights; pass no others")
    if features.variable_stride_per_key():
        raise ValueError("a KeyedJaggedTensor must have one batch size for all its keys")
    names = features.keys()
    if len(set(names)) != len(names):
        raise ValueError("a feature occurs twice in the KeyedJaggedTensor")
    size = features.stride()
    offsets = features.offsets()
    check_offsets("offsets", offsets, len(features.values()))
    counts = np.diff(features.offset_per_key()).tolist()
    lengths = offsets.diff().view(len(names), size)
    # Bags of one length need no offsets, which makes them much quicker.
    are_even = (lengths == lengths[:, :1]).all(1).tolist()
    ids: dict[str, Tensor | Ragged] = {}
    for number, (name, values) in enumerate(
        zip(names, features.values().split(counts), strict=True)
    ):
        if size and are_even[number] and mode_of(mode, name) is not None:
            ids[name] = values.view(size, len(values) // size)
        else:
            own = offsets[number * size : (number + 1) * size + 1]
            ids[name] = Ragged(values, own - own[0])
    if (all_weights := features.weights_or_none()) is None:
        return ids, {}
    pieces = zip(ids.items(), all_weights.split(counts), strict=True)
    weights = {name: w.view(x.shape) if isinstance(x, Tensor) else w for (name, x), w in pieces}
    # It has weights for all of its features or for none, and unpooled ones have no use for them.
    return ids, {name: w for name, w in weights.items() if mode_of(mode, name) is not None}


def _check_names(ids: Features, weights: Features, known: list[str], *, partial: bool) -> None:
    if unknown := [name for name in ids if name not in known]:
        raise ValueError(f"unknown features {unknown}; the collection has {known}")
    if not partial and (missing := [name for name in known if name not in ids]):
        raise ValueError(
            f"the features {missing} are missing; to leave them out, pass partial=True"
        )
    if stray := [name for name in weights if name not in ids]:
        raise ValueError(f"there are weights for {stray}, but no IDs")


def _read_feature(
    ids: Any, weights: Tensor | Ragged | None, mode: str | None, table: TableSettings
) -> Feature:
    """A feature is one ID for each sample, a matrix of bags, or a Ragged of them.

    An unpooled one may have more axes.
    """
    if isinstance(ids, Tensor) and (ids.dim() == 1 or (mode is None and ids.dim() > 1)):
        size = ids.shape[0]
        length = math.prod(ids.shape[1:])
        bagged = BaggedIds(flat_ids(ids, None, table), (size,), size, fields=1, length=length)
    else:
        bagged = bagged_ids(ids, None, None, False, table)
    if bagged.shape[1:] not in ((), (1,)):
        raise ValueError(f"a Ragged needs one row for each sample, not {bagged.shape}")
    bagged.shape = tuple(bagged.ids.shape) if mode is None else bagged.shape[:1]
    return Feature(bagged, sample_weights(weights, ids, mode), mode, ids)


def join_features(
    features: Sequence[Feature], numbers: tuple[int, ...]
) -> tuple[BaggedIds, Tensor | None]:
    """Features of one batch size and mode as a lookup in the fields `numbers`, with weights."""
    all_bags = [feature.bagged for feature in features]
    samples, fields = all_bags[0].samples, len(features)
    ids = torch.cat([bagged.ids for bagged in all_bags])
    shape = (len(ids),) if features[0].mode is None else (fields, samples)
    joined = BaggedIds(ids, shape, samples, fields, by_field=True, numbers=numbers)
    length = all_bags[0].length
    if length >= 0 and all(bagged.length == length for bagged in all_bags):
        joined.length = length
    else:
        joined.offsets = _joined_offsets(all_bags)
    if all(feature.weights is None for feature in features):
        return joined, None
    weights = [
        torch.ones_like(x.bagged.ids, dtype=torch.float32) if x.weights is None else x.weights
        for x in features
    ]
    return joined, torch.cat(weights)


def _joined_offsets(all_bags: list[BaggedIds]) -> Tensor:
    """The offsets of all bags, feature by feature, checked before any table changes."""
    pieces: list[Tensor] = []
    start = 0
    longest = max(bagged.length for bagged in all_bags)
    for bagged in all_bags:
        offsets = bagged.offsets
        if offsets is None:
            offsets = torch.arange(bagged.samples + 1, device=bagged.ids.device) * bagged.length
        else:
            check_offsets("offsets", offsets, len(bagged.ids))
            longest = max(longest, longest_row(offsets, len(bagged.ids)))
        pieces.append(offsets[1 if pieces else 0 :] + start)
        start += len(bagged.ids)
    joined = torch.cat(pieces)
    note_checked(joined, start, longest)
    return joined
