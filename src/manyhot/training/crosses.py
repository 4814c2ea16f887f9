"""Find the pairs and triples of columns whose combinations predict what the columns alone do not.

The candidates are ranked on a sample of bounded size, among a bounded number of columns. So apart
from one look at each column, the search does not grow with the log.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.features.crossing import Crossing, first_ids, single_valued_fields
from manyhot.data.features.declared import declared_crosses
from manyhot.data.features.schema import Schema
from manyhot.data.kernels.crosses import cross_gain, spread_ids
from manyhot.models.linear.learner import LinearLearner, learn_sample
from manyhot.models.losses import loss_of
from manyhot.models.settings import Settings
from manyhot.progress import Progress
from manyhot.training.start import StartingModel

_ROWS_PER_SAMPLED = 16
_MIN_SAMPLE_ROWS = 65_536
_MAX_SAMPLE_ROWS = 500_000
# Without validation rows, the last of this many parts of the sample stands in.
_PARTS_OF_SAMPLE = 5
_MAX_COLUMNS = 48
_MAX_OUTPUTS = 8
_RIDGE = 3.0
# The candidates: the best pairs, and the best triples that extend the first few of those.
_PAIRS = 36
_PAIRS_EXTENDED = 6
_TRIPLES = 12
# Two crosses count as one unless together they have this many times the combinations of either.
_LEAST_REFINEMENT = 1.03
# Where each must prove itself: how many may, how many may fail in a row, and by how much.
_MAX_PROVEN = 16
_MAX_MISSES = 5
_LEAST_GAIN = 3e-4

# The numbers of a cross's columns, in order.
Members = tuple[int, ...]
Sampler = Callable[[int], Batch]


def search_crosses(
    start: StartingModel,
    schema: Schema,
    training: Sampler,
    valid: Sampler | None,
    training_rows: int,
) -> Schema:
    """The schema with the crosses that help. The search takes samples, which grow with the log."""
    rows = min(max(training_rows // _ROWS_PER_SAMPLED, _MIN_SAMPLE_ROWS), _MAX_SAMPLE_ROWS)
    sample = training(rows)
    trials = _Trials(schema, start)
    if training_rows <= start.kind.crosses_freely_up_to:
        found = [*_Ranking(schema, sample, trials.learn([], sample)[1]).candidates()]
    elif valid is None:
        cut = len(sample) - len(sample) // _PARTS_OF_SAMPLE
        found = trials.proven(sample.slice(0, cut), sample.slice(cut, len(sample)))
    else:
        found = trials.proven(sample, valid(rows))
    # Hosts of different makes may round differently.
    return _crossed(schema, start.job.ranks.gather("the crosses", found)[0])


def without_searched_crosses(schema: Schema, start: StartingModel) -> Schema:
    """An unfinished model's schema as it was before the search."""
    if start.earlier:
        return schema
    named = declared_crosses(start.job.options, schema.names, start.job.log.name)
    return replace(schema, crosses=schema.crosses[: len(named)])


class _Trials:
    """The linear model, tried with some crosses."""

    def __init__(self, schema: Schema, start: StartingModel) -> None:
        settings = start.settings
        self._schema = schema
        self._settings = Settings(l1=settings.l1, entry=settings.entry, seed=settings.seed)
        self._on_progress = start.job.on_progress
        self._rows = 0

    def learn(self, crosses: Sequence[Members], sample: Batch) -> tuple[LinearLearner, Array]:
        """The model, and its progressive outputs."""
        wider = _crossed(self._schema, crosses)
        crossed = Crossing(self._schema, wider)(sample)
        learner, outputs = learn_sample(wider, crossed, self._settings)
        self._rows += len(sample)
        self._on_progress(Progress("Trying crosses", self._rows))
        return learner, outputs

    def proven(self, sample: Batch, valid: Batch) -> list[Members]:
        """Try the candidates in turn.

        One stays if it lowers the loss on `valid`, and also the progressive loss on `sample`.
        """

        def losses(learner: LinearLearner, outputs: Array) -> Array:
            later = learner.outputs(Crossing(self._schema, learner.setup.schema)(valid))
            return np.array([self._loss(outputs, sample), self._loss(later, valid)])

        kept: list[Members] = []
        learner, outputs = self.learn(kept, sample)
        best = losses(learner, outputs)
        gains = _Ranking(self._schema, sample, outputs).candidates()
        misses = 0
        for members in _best(gains, len(gains)):
            if gains[members] <= 0 or misses == _MAX_MISSES or len(kept) == _MAX_PROVEN:
                break
            found = losses(*self.learn([*kept, members], sample))
            if (found < best * (1 - _LEAST_GAIN)).all():
                kept, best, misses = [*kept, members], found, 0
            else:
                misses += 1
        return kept

    def _loss(self, outputs: Array, batch: Batch) -> float:
        losses = loss_of(self._schema).value(outputs, batch.labels)
        return float(np.average(losses, 0, batch.weights))


class _Ranking:
    """Crosses, ranked by what a Newton step from the linear model gains for each combination.

    Each row takes the step of the other rows with its combination, so memorising gains nothing.
    """

    def __init__(self, schema: Schema, sample: Batch, outputs: Array) -> None:
        self._schema = schema
        self._terms = _newton_terms(schema, sample, outputs)
        self._sums = np.empty((2 << len(sample).bit_length(), 2), np.float32)
        self._gains: dict[Members, float] = {}
        self._counts: dict[Members, int] = {}
        single = single_valued_fields(schema)
        places = np.full(len(schema.field_names), -1)
        places[single] = range(len(single))
        hashes = np.empty((len(single), len(sample)), np.uint32)
        spread_ids(first_ids(sample, places), hashes)
        self._hashes = dict(zip(single, hashes, strict=True))

    def candidates(self) -> dict[Members, float]:
        """Each with what it gains beyond the best of its parts, which may be less than nothing."""
        alone: dict[Members, float] = {(field,): self._gain((field,)) for field in self._hashes}
        fields = sorted(field for (field,) in _best(alone, _MAX_COLUMNS))
        pairs = self._best_new(self._beyond_parts(itertools.combinations(fields, 2)), _PAIRS, ())
        extended = itertools.product(_best(pairs, _PAIRS_EXTENDED), fields)
        triples = self._beyond_parts(
            tuple(sorted([*pair, field])) for pair, field in extended if field not in pair
        )
        return pairs | self._best_new(triples, _TRIPLES, pairs)

    def _best_new(
        self, gains: dict[Members, float], count: int, taken: Iterable[Members]
    ) -> dict[Members, float]:
        """The best of those that divide the rows in a way of their own."""
        chosen: dict[Members, float] = {}
        for members in _best(gains, len(gains)):
            if len(chosen) == count:
                break
            parts = itertools.combinations(members, len(members) - 1)
            if not any(self._are_alike(members, other) for other in (*parts, *taken, *chosen)):
                chosen[members] = gains[members]
        return chosen

    def _are_alike(self, first: Members, second: Members) -> bool:
        counts = self._combinations(first), self._combinations(second)
        most = _LEAST_REFINEMENT * min(counts)
        return max(counts) < most and self._combinations(tuple({*first, *second})) < most

    def _combinations(self, members: Members) -> int:
        if members not in self._counts:
            changes = np.diff(np.sort(self._hashed(members)))
            self._counts[members] = 1 + int(np.count_nonzero(changes))
        return self._counts[members]

    def _hashed(self, members: Members) -> Array:
        return functools.reduce(np.bitwise_xor, (self._hashes[field] for field in members))

    def _beyond_parts(self, crosses: Iterable[Members]) -> dict[Members, float]:
        names, named = self._schema.names, set(self._schema.crosses)
        gains = {}
        for members in crosses:
            if tuple(names[field] for field in members) not in named:
                parts = itertools.combinations(members, len(members) - 1)
                gains[members] = self._gain(members) - max(0, *map(self._gain, parts))
        return gains

    def _gain(self, members: Members) -> float:
        if members not in self._gains:
            hashes = self._hashed(members)
            gains = (cross_gain(hashes, terms, _RIDGE, self._sums) for terms in self._terms)
            self._gains[members] = sum(gains)
        return self._gains[members]


def _newton_terms(schema: Schema, sample: Batch, outputs: Array) -> Array:
    """By output and row, the gradient and the curvature of the weighted loss."""
    weights = sample.weights / sample.weights.mean()
    loss = loss_of(schema)
    derivatives = loss.derivatives(outputs, sample.labels)
    gradients, curvatures = (x.reshape(len(sample), -1).T[:_MAX_OUTPUTS] for x in derivatives)
    if loss.has_dispersion:
        # The ridge must not depend on the labels' unit.
        noise = np.square(gradients).sum() / (curvatures.sum() or 1) or 1
        level = curvatures.mean() or 1
        gradients, curvatures = gradients / np.sqrt(noise * level), curvatures / level
    return np.ascontiguousarray(
        np.stack([weights * gradients, weights * curvatures], 2), np.float32
    )


def _best(gains: dict[Members, float], count: int) -> list[Members]:
    return sorted(gains, key=lambda members: -gains[members])[:count]


def _crossed(schema: Schema, crosses: Iterable[Members]) -> Schema:
    names = schema.names
    added = [tuple(names[field] for field in members) for members in crosses]
    return replace(schema, crosses=(*schema.crosses, *added))
