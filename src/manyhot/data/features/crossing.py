"""Add crosses to rows that have been read without them."""

import itertools
from dataclasses import replace

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.buffers import recycled
from manyhot.data.features.schema import Schema
from manyhot.data.kernels.crosses import append_crosses, first_features

_SINGLE_VALUED = ("id", "integer", "amount", "time")


class Crossing:
    """Makes a batch of `schema` into that which `wider` would have read. Threads may share it.

    `wider` ends with more crosses, all of single-valued columns.
    """

    def __init__(self, schema: Schema, wider: Schema) -> None:
        added = wider.crosses[len(schema.crosses) :]
        places = {name: place for place, name in enumerate({*itertools.chain(*added)})}
        of_columns = [places.get(name, -1) for name in schema.names]
        self._places = np.array(of_columns + [-1] * len(schema.crosses))
        self._members = np.full((len(added), max(map(len, added), default=0)), -1)
        for members, cross in zip(self._members, added, strict=True):
            members[: len(cross)] = [places[name] for name in cross]

    def __call__(self, batch: Batch) -> Batch:
        added = len(self._members)
        if not added:
            return batch
        offsets = batch.offsets + added * np.arange(len(batch) + 1)
        fields, ids, values = (recycled((int(offsets[-1]),), kind) for kind in ("i4", "i8", "f4"))
        append_crosses(
            batch.offsets,
            (batch.fields, batch.ids, batch.values),
            first_ids(batch, self._places),
            self._members,
            len(self._places),
            recycled((added, len(batch)), np.uint64),
            (fields, ids, values),
        )
        return replace(batch, offsets=offsets, fields=fields, ids=ids, values=values)


def single_valued_fields(schema: Schema) -> list[int]:
    return [field for field, column in enumerate(schema.columns) if column.role in _SINGLE_VALUED]


def without_late_crosses(schema: Schema) -> Schema:
    """The schema without those of its last crosses that a `Crossing` can add."""
    names = schema.names
    single = {names[field] for field in single_valued_fields(schema)}
    crosses = list(schema.crosses)
    while crosses and single.issuperset(crosses[-1]):
        crosses.pop()
    return replace(schema, crosses=tuple(crosses))


def first_ids(batch: Batch, places: Array) -> Array:
    """Each row's first ID in the fields that have a place, which is their row in the result."""
    firsts = np.zeros((places.max(initial=-1) + 1, len(batch)), np.int64)
    first_features(batch.offsets, batch.fields, batch.ids, places, firsts)
    return firsts
