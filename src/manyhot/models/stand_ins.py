"""What a model scores in place of a value that it has never seen, or that is left out.

Zero will not do. Adding a number to all of a column's weights and taking it from the intercept
changes no learned row's score, so training may leave them anywhere.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.features.schema import Schema
from manyhot.kernels.compiler.jit import kernel
from manyhot.kernels.cpu.serving import NEW, TYPICAL, TYPICAL_ID, find_stand_in, position_in_cell
from manyhot.models.fields import FieldChange
from manyhot.models.losses import loss_of
from manyhot.ranks import Ranks

# A cell's features differ in kind, as a number's exact ID does from its ranges, so each position
# has stand-ins of its own. A time has the most. Further features of a list share the last.
_POSITIONS = 5
# Fewer rows than this replace only their share of the earlier stand-ins.
_ENOUGH_ROWS = 512
# Under an L1 penalty or an entry rule, over this share of a column's values may have no weight.
# A new one then has none either, and an export need not list the others to tell them from it.
_OFTEN_ZERO = 0.1
_SAVED = "stand_ins"
# The columns of `_Sums.rarities`.
_OF_ALL, _OF_ZEROS = range(2)


class Sighting(NamedTuple):
    """Some rows, and what a model holds for their IDs.

    Attributes:
        places: for each feature, the row of `vectors` and of `rarities` that its ID has.
        vectors: they start with the ID's weights, and are zeros if it has no row.
        rarities: about one over the ID's count. Each value then counts once, however often it
            occurs, and one that occurs only in these rows counts the most.
    """

    rows: Batch
    places: Array
    vectors: Array
    rarities: Array


class _Sums(NamedTuple):
    """By field and position. `vectors` also go by kind, as in `StandIns`."""

    vectors: Array
    rarities: Array


@dataclass(frozen=True)
class StandIns:
    """A vector for each field, kind and position in a cell. A field that has none gets zeros.

    The kind NEW is the mean of the values that were new in some rows, and TYPICAL is what those
    rows hold on average. Only a feature of value 1 has a stand-in, since others have no scale.
    """

    vectors: Array

    @staticmethod
    def none(width: int) -> "StandIns":
        return StandIns(np.zeros((0, 2, _POSITIONS, width), np.float32))

    @staticmethod
    def from_saved(saved: Mapping[str, Array], width: int) -> "StandIns":
        """Before format version 3 there were none."""
        return StandIns(np.array(saved[_SAVED])) if _SAVED in saved else StandIns.none(width)

    def to_saved(self) -> dict[str, Array]:
        return {_SAVED: self.vectors}

    @property
    def has_new(self) -> Array:
        """For each field, whether a value never seen differs from one whose row is zeros."""
        return np.asarray(self.vectors[:, NEW].any((1, 2)))

    def typical_row(self) -> Batch:
        """One row, whose features all score as the typical ones."""
        is_used = self.vectors[:, TYPICAL].any(2)
        lengths = (is_used * np.arange(1, _POSITIONS + 1)).max(1)
        fields = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        ids, values = np.full(len(fields), TYPICAL_ID), np.ones(len(fields), np.float32)
        offsets = np.array([0, len(fields)])
        return Batch(offsets, fields, ids, values, np.zeros(1, np.float32), np.ones(1))

    def fill(self, batch: Batch, is_known: Array, vectors: Array) -> None:
        """Write the stand-ins among `vectors`, which have a row for each feature."""
        features = batch.fields, batch.ids, batch.values
        _fill(batch.offsets, features, is_known, self.vectors, vectors)

    def scaled(self, factors: Array) -> "StandIns":
        return StandIns((self.vectors * factors).astype(np.float32))

    def carried(self, change: FieldChange) -> "StandIns":
        if not len(self.vectors):
            return self
        fresh = np.zeros((change.fields, *self.vectors.shape[1:]), np.float32)
        return StandIns(change.carried(self.vectors, fresh, axis=0))

    def followed_by(self, later: "StandIns", rows: int) -> "StandIns":
        """`later` was measured on so many rows."""
        if rows >= _ENOUGH_ROWS or not len(self.vectors):
            return later
        return StandIns(self.vectors + rows / _ENOUGH_ROWS * (later.vectors - self.vectors))


def measure(sighting: Sighting, schema: Schema, ranks: Ranks) -> StandIns:
    """The stand-ins that all ranks' rows give."""
    rows, places, held, rarities = sighting
    fields, width = len(schema.field_members), held.shape[1]
    sums = _Sums(np.zeros((fields, 2, _POSITIONS, width)), np.zeros((fields, _POSITIONS, 2)))
    features = rows.fields, places, rows.values
    _add(rows.offsets, features, rows.weights, held, rarities, loss_of(schema).output_count, sums)
    vectors, rarities = map(ranks.all_reduce, sums)
    (weight,) = ranks.all_reduce(np.array([rows.weights.sum()]))

    # The order of a list's values says nothing.
    lists = {column.name for column in schema.columns if column.holds_many}
    is_list = np.array([not lists.isdisjoint(names) for names in schema.field_members])
    vectors[is_list, NEW] = vectors[is_list, NEW].sum(1, keepdims=True)
    rarities[is_list] = rarities[is_list].sum(1, keepdims=True)

    of_all = rarities[..., _OF_ALL, None]
    vectors[:, NEW] /= np.where(of_all > 0, of_all, 1)
    vectors[:, TYPICAL] /= weight or 1
    by_field = rarities.sum(1)
    vectors[by_field[:, _OF_ZEROS] > _OFTEN_ZERO * by_field[:, _OF_ALL], NEW] = 0
    return StandIns(vectors.astype(np.float32))


@kernel
def _add(
    offsets: Array,
    features: tuple[Array, Array, Array],
    weights: Array,
    vectors: Array,
    rarities: Array,
    outputs: int,
    sums: _Sums,
) -> None:
    fields, places, values = features
    for row in range(len(weights)):
        for i in range(offsets[row], offsets[row + 1]):
            position = position_in_cell(fields, offsets[row], i, _POSITIONS)
            rarity = weights[row] * rarities[places[i]] * (values[i] == 1)
            is_zero = True
            for column in range(vectors.shape[1]):
                number = vectors[places[i], column]
                sums.vectors[fields[i], NEW, position, column] += rarity * number
                sums.vectors[fields[i], TYPICAL, position, column] += (
                    weights[row] * values[i] * number
                )
                is_zero &= column >= outputs or number == 0
            sums.rarities[fields[i], position, _OF_ALL] += rarity
            sums.rarities[fields[i], position, _OF_ZEROS] += rarity * is_zero


@kernel
def _fill(
    offsets: Array,
    features: tuple[Array, Array, Array],
    is_known: Array,
    stand_ins: Array,
    vectors: Array,
) -> None:
    fields, ids, values = features
    for row in range(len(offsets) - 1):
        for i in range(offsets[row], offsets[row + 1]):
            if is_known[i] or values[i] != 1 or fields[i] >= len(stand_ins):
                continue
            found = find_stand_in(stand_ins, fields, offsets[row], i, ids[i] == TYPICAL_ID)
            vector = stand_ins[found]
            for column in range(len(vector)):
                vectors[i, column] = vector[column]
