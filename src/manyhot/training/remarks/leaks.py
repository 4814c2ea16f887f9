"""Find the columns that give the label away."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from manyhot.data.batch import Batch
from manyhot.data.features.schema import Schema
from manyhot.models.learner import Pass, Setup
from manyhot.models.linear.keys import find_keys
from manyhot.models.linear.learner import LinearLearner
from manyhot.models.losses import loss_of
from manyhot.models.settings import Settings
from manyhot.training.rows.sample import is_above_zero

_ROWS_PER_SIDE = 1_000
_FEATURES_PER_SIDE = 1 << 19
_LEAST_ROWS = 100
_LEAST_ROWS_PER_CLASS = 10
# A leak leaves less than this share of the loss. Honest columns often explain most of a number.
_LEFT_OF_CLASSES, _LEFT_OF_NUMBERS = 0.15, 0.03
# Where all columns together leave more, none is tried alone.
_LEFT_BY_ALL = 0.6


def _balanced(sample: Batch) -> Batch | None:
    """Shuffled rows of weight 1, as many with a label of 0 as without. None if they are too few.

    IDs that occur once become one ID, so that having an order number at all can be learned.
    """
    random = np.random.default_rng(0)
    most_rows = min(_ROWS_PER_SIDE, _FEATURES_PER_SIDE * len(sample) // max(len(sample.ids), 1))
    is_above = is_above_zero(sample)
    sides = [random.permutation(np.flatnonzero(x))[:most_rows] for x in (is_above, ~is_above)]
    rows = sample.take(random.permutation(np.concatenate(sides)))
    if len(rows) < _LEAST_ROWS:
        return None
    keys = find_keys(rows)
    ids = np.where(keys.repeats[keys.places] > 1, rows.ids, 0)
    return replace(rows, ids=ids, weights=np.ones(len(rows)), bases=None)


def leaking_columns(schema: Schema, sample: Batch, names: Collection[str]) -> list[str]:
    """Those of the `names` from which a linear model predicts the sample almost perfectly."""
    fields = [field for field, name in enumerate(schema.names) if name in names]
    if not fields or (rows := _balanced(sample)) is None:
        return []
    has_classes = loss_of(schema).has_classes
    if has_classes and np.bincount(is_above_zero(rows), minlength=2).min() < _LEAST_ROWS_PER_CLASS:
        return []
    constant = _late_loss(schema, _with_fields(rows, []))
    if not _late_loss(schema, _with_fields(rows, fields)) < _LEFT_BY_ALL * constant:
        return []
    limit = (_LEFT_OF_CLASSES if has_classes else _LEFT_OF_NUMBERS) * constant
    return [schema.names[x] for x in fields if _late_loss(schema, _with_fields(rows, [x])) < limit]


def _with_fields(batch: Batch, fields: list[int]) -> Batch:
    kept = np.flatnonzero(np.isin(batch.fields, fields))
    return replace(
        batch,
        offsets=kept.searchsorted(batch.offsets),
        fields=batch.fields[kept],
        ids=batch.ids[kept],
        values=batch.values[kept],
    )


def _late_loss(schema: Schema, rows: Batch) -> float:
    """The progressive loss of a new linear model, on the second half of the rows."""
    learner = LinearLearner.new(Setup(schema, Settings(l1=0.0, entry=None, seed=0)), rows)
    outputs = np.concatenate([outputs for _, outputs in learner.learn([rows], Pass())])
    losses = loss_of(schema).value(outputs, rows.labels)
    return float(losses[len(rows) // 2 :].mean())
