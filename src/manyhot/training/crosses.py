"""Find the pairs of columns whose combinations predict what the columns alone do not."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.features.declared import declared_crosses
from manyhot.data.features.schema import Schema
from manyhot.data.kernels.examples import cross_gain, cross_ids, first_features
from manyhot.models.learner import Pass, Setup
from manyhot.models.linear.learner import LinearLearner
from manyhot.models.losses import loss_of
from manyhot.models.settings import Settings
from manyhot.progress import Progress
from manyhot.training.job import Job
from manyhot.training.start import StartingModel

MAX_CROSSES = 16
_ROWS_PER_SAMPLED = 16
_MIN_SAMPLE_ROWS = 65_536
_MAX_SAMPLE_ROWS = 500_000
_MAX_COLUMNS = 48
_MAX_MISSES = 5
_LEAST_GAIN = 3e-4
_MAX_OUTPUTS = 8
_RIDGE = 3.0
_SINGLE_VALUED = ("id", "integer", "amount", "time")

Pair = tuple[int, int]


def search_crosses(
    job: Job,
    start: StartingModel,
    schema: Schema,
    training: Callable[[int], Batch],
    valid: Callable[[int], Batch],
    training_rows: int,
) -> Schema:
    """The schema with the crosses that help. The search takes samples, which grow with the log."""
    rows = min(max(training_rows // _ROWS_PER_SAMPLED, _MIN_SAMPLE_ROWS), _MAX_SAMPLE_ROWS)
    sample = training(rows)
    trials = itertools.count(1)

    def tick() -> None:
        job.on_progress(Progress("Trying crosses", next(trials) * len(sample)))

    pairs = _find_pairs(schema, sample, valid(rows), start.settings, tick)
    # Hosts of different makes may round differently.
    return _crossed(schema, job.ranks.gather("the crosses", pairs)[0])


def without_searched_crosses(schema: Schema, job: Job, start: StartingModel) -> Schema:
    """An unfinished model's schema as it was before the search."""
    if start.earlier:
        return schema
    named = declared_crosses(job.options, schema.names, job.log.name)
    return replace(schema, crosses=schema.crosses[: len(named)])


def with_crosses(batch: Batch, schema: Schema, wider: Schema) -> Batch:
    """A batch of `schema` as it would have been read by `wider`, which ends with more pairs."""
    added = wider.crosses[len(schema.crosses) :]
    pairs = [(schema.names.index(first), schema.names.index(second)) for first, second in added]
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
    return Batch(offsets, fields, ids, values, batch.labels, batch.weights, batch.bases)


def _crossed(schema: Schema, pairs: Sequence[Pair]) -> Schema:
    added = [(schema.names[first], schema.names[second]) for first, second in pairs]
    return replace(schema, crosses=(*schema.crosses, *added))


def _find_pairs(
    schema: Schema, sample: Batch, valid: Batch, settings: Settings, tick: Callable[[], None]
) -> list[Pair]:
    """Try the most promising pairs in turn, with the linear model.

    One stays if it lowers the loss on `valid`, and also the progressive loss on `sample`.
    """
    plain = Settings(l1=settings.l1, entry=settings.entry, seed=settings.seed)

    def trial(pairs: list[Pair]) -> tuple[Array, Array]:
        wider = _crossed(schema, pairs)
        crossed = with_crosses(sample, schema, wider)
        learner = LinearLearner.new(Setup(wider, plain), crossed)
        learned = learner.learn([crossed], Pass())
        outputs = np.concatenate([outputs for _, outputs in learned])
        checks = (outputs, sample), (learner.outputs(with_crosses(valid, schema, wider)), valid)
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
    loss = loss_of(schema)
    derivatives = loss.derivatives(outputs, sample.labels)
    slopes, curvatures = (x.reshape(len(sample), -1).T[:_MAX_OUTPUTS] for x in derivatives)
    if loss.has_dispersion:
        # The ridge must not depend on the labels' unit.
        noise = np.square(slopes).sum() / (curvatures.sum() or 1) or 1
        level = curvatures.mean() or 1
        slopes, curvatures = slopes / np.sqrt(noise * level), curvatures / level
    by_output = np.stack([weights * slopes, weights * curvatures], 2).astype(np.float32)
    sums = np.empty((2 << len(sample).bit_length(), 2), np.float32)

    def gain(left: Array, right: Array) -> float:
        return sum(cross_gain(left, right, terms, _RIDGE, sums) for terms in by_output)

    firsts = _first_ids(sample, schema)
    single = [f for f, column in enumerate(schema.columns) if column.role in _SINGLE_VALUED]
    alone = {field: gain(firsts[field], firsts[field]) for field in single}
    fields = sorted(sorted(single, key=lambda field: -alone[field])[:_MAX_COLUMNS])
    gains = {
        (a, b): gain(firsts[a], firsts[b]) - max(alone[a], alone[b], 0)
        for a, b in itertools.combinations(fields, 2)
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
    return float(np.average(loss_of(schema).value(outputs, batch.labels), 0, batch.weights))
