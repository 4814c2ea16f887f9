"""Find the pairs of columns whose combinations predict what the columns alone do not."""

from collections.abc import Callable, Sequence
from itertools import combinations

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.features.schema import Schema
from manyhot.data.kernels.examples import cross_gain, cross_ids, first_features
from manyhot.models.linear.learner import Learner
from manyhot.models.metrics import metrics_for, probabilities
from manyhot.models.settings import Settings

MAX_CROSSES = 16
_MAX_COLUMNS = 48
_MAX_MISSES = 5
_LEAST_GAIN = 3e-4
_RIDGE = 3.0
_SINGLE_VALUED = ("id", "integer", "amount", "time")

Pair = tuple[int, int]


def with_crosses(batch: Batch, schema: Schema, pairs: Sequence[Pair]) -> Batch:
    """The batch as it would have been read, had `schema` ended with these crosses."""
    if not pairs:
        return batch
    firsts = _first_ids(batch, schema)
    crossed = np.array([_cross(firsts[a], firsts[b]) for a, b in pairs]).T
    offsets = batch.offsets + len(pairs) * np.arange(len(batch) + 1)
    places, old = offsets[1:, None] - np.arange(len(pairs), 0, -1), np.ones(offsets[-1], bool)
    old[places] = False
    fields, ids, values = (np.empty(offsets[-1], kind) for kind in ("i4", "i8", "f4"))
    fields[old], ids[old], values[old] = batch.fields, batch.ids, batch.values
    fields[places] = len(schema.field_names) + np.arange(len(pairs))
    ids[places], values[places] = crossed, 1
    return Batch(offsets, fields, ids, values, batch.labels, batch.weights)


def find_crosses(
    schema: Schema, sample: Batch, valid: Batch, settings: Settings, tick: Callable[[], None]
) -> list[Pair]:
    """Try the most promising pairs in turn, with the linear model.

    One stays if it lowers the loss on `valid`, and also the progressive loss on `sample`.
    """
    settings = Settings(settings.l1, settings.entry, seed=settings.seed)

    def trial(pairs: list[Pair]) -> tuple[Array, Array]:
        learner = Learner(settings, squared=schema.loss == "squared")
        learned = learner.learn([with_crosses(sample, schema, pairs)])
        outputs = np.concatenate([outputs for _, outputs in learned])
        checks = (outputs, sample), (learner.logits(with_crosses(valid, schema, pairs)), valid)
        tick()
        return outputs, np.array([_loss(schema, *check) for check in checks])

    kept: list[Pair] = []
    outputs, best = trial(kept)
    misses = 0
    for pair in _promising(schema, sample, outputs):
        losses = trial([*kept, pair])[1]
        if (losses < best * (1 - _LEAST_GAIN)).all():
            kept, best, misses = [*kept, pair], losses, 0
        else:
            misses += 1
        if misses == _MAX_MISSES or len(kept) == MAX_CROSSES:
            break
    return kept


def _promising(schema: Schema, sample: Batch, outputs: Array) -> list[Pair]:
    """Ranked by what one Newton step for each combination gains, leaving each row out in turn."""
    weights = sample.weights / sample.weights.mean()
    if schema.loss == "squared":
        errors = outputs - sample.labels
        slopes, curvatures = weights * errors / (errors.std() or 1), weights
    else:
        chances = probabilities(outputs)
        slopes, curvatures = weights * (chances - sample.labels), weights * chances * (1 - chances)
    terms = np.stack([slopes, curvatures], 1).astype(np.float32)
    sums = np.empty((2 << len(sample).bit_length(), 2), np.float32)

    def gain(left: Array, right: Array) -> float:
        return cross_gain(left, right, terms, _RIDGE, sums)

    firsts = _first_ids(sample, schema)
    single = [f for f, column in enumerate(schema.columns) if column.role in _SINGLE_VALUED]
    alone = {field: gain(firsts[field], firsts[field]) for field in single}
    fields = sorted(sorted(single, key=lambda field: -alone[field])[:_MAX_COLUMNS])
    gains = {
        (a, b): gain(firsts[a], firsts[b]) - max(alone[a], alone[b], 0)
        for a, b in combinations(fields, 2)
        if (schema.names[a], schema.names[b]) not in schema.crosses
    }
    return sorted((pair for pair in gains if gains[pair] > 0), key=lambda pair: -gains[pair])


def _first_ids(batch: Batch, schema: Schema) -> Array:
    firsts = np.zeros((len(schema.columns), len(batch)), np.int64)
    first_features(batch.offsets, batch.fields, batch.ids, firsts)
    return firsts


def _cross(left: Array, right: Array) -> Array:
    ids = np.empty_like(left)
    cross_ids(left, right, ids)
    return ids


def _loss(schema: Schema, outputs: Array, batch: Batch) -> float:
    metrics = metrics_for(schema.loss)
    metrics.add(outputs, batch.labels, batch.weights)
    return metrics.loss or 0.0
