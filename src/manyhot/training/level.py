"""The one step after training that sets a model's level: the rate that it predicts overall."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from manyhot.arrays import Array, weighted_sum
from manyhot.data.batch import Batch
from manyhot.data.features.crossing import Crossing
from manyhot.data.features.schema import Schema
from manyhot.data.rows import RowStream
from manyhot.models.losses.loss import Loss
from manyhot.models.model import Model
from manyhot.training.rows.sample import DAY, STRAY_SHARE, Sample
from manyhot.training.rows.shares import dealt

_LATEST_SHARE = 1 / 12
# A shift within this many standard errors is taken for chance.
_SIGNIFICANT = 1
# A run that goes on from a model has the whole say from this share of its rows, or this many.
_SHARE_TO_OVERRULE, _ROWS_TO_OVERRULE = 1 / 6, 50_000
_ROWS_AT_ONCE = 8192
_NEWTON_STEPS = 40
_SETTLED = 1e-3


@dataclass(frozen=True)
class Level:
    """The rows whose rate a model is to end at.

    Attributes:
        chosen: a mask over the sample.
        read_as: the schema of the sample's rows. A model's may end with more crosses.
        days: how many the rows span, if they are the last whole days.
    """

    sample: Sample
    chosen: Array
    read_as: Schema
    days: int | None = None

    @staticmethod
    def of(sample: Sample, schema: Schema, *, latest: bool, share: float = 1.0) -> "Level":
        """The latest rows or all, of the earliest `share` of the log."""
        times = sample.times
        is_within = times <= sample.time_at(share)
        start = sample.time_at(share * (1 - _LATEST_SHARE))
        if not latest or not math.isfinite(start):
            return Level(sample, is_within, schema)
        if schema.clock is None or not schema.clock.holds_times:
            return Level(sample, is_within & (times >= start), schema)
        # Whole days, so that no hour counts for more than another.
        end = sample.time_at(share * (1 - STRAY_SHARE))
        days = int((end - start) // DAY) + 1
        return Level(sample, is_within & (times > end - days * DAY), schema, days)

    def batches(self, model: Model) -> Iterator[Batch]:
        """The rows, as a learner takes them."""
        rows = RowStream([self.sample.weighted(self.chosen)])
        crossed = Crossing(self.read_as, model.schema)
        while batch := rows.next(_ROWS_AT_ONCE):
            yield dealt(crossed(batch), model.learner.setup.ranks)

    def give_to(self, model: Model, earlier_rows: int) -> float:
        """Shift the model's outputs. Returns its loss on the rows then, over a constant's."""
        learner, loss = model.learner, model.loss
        # As they were learned. With thinned negatives weighted up, memorising would seem a shift.
        thinning = -math.log(learner.baseline.negative_rate)
        scored = [
            (learner.outputs_for_learned(batch) + thinning, batch.labels, batch.weights)
            for batch in self.batches(model)
        ]
        outputs, labels, weights = map(np.concatenate, zip(*scored, strict=True))
        weights = weights / weights.mean()
        needed = min(earlier_rows * _SHARE_TO_OVERRULE, _ROWS_TO_OVERRULE)
        say = min(self.sample.counts.sum() / max(needed, 1), 1)
        share = say * _beyond_chance(loss, outputs, labels, weights)
        shift = _shift(loss, outputs, labels, weights, share)
        learner.shift(shift)

        flat = np.broadcast_to(outputs.mean(0), outputs.shape)
        constant = flat + _shift(loss, flat, labels, weights, 1.0)
        losses = [weights * loss.value(x, labels) for x in (outputs + shift, constant)]
        # Without each one's worst row, since a single absurd label could outweigh all others.
        own, plain = (each.sum() - each.max() for each in losses)
        return float(own / plain) if plain > 0 else 1.0


def _beyond_chance(loss: Loss, outputs: Array, labels: Array, weights: Array) -> Array:
    """For each output, the share of its mean error that is no chance."""
    gradients, curvatures = loss.derivatives(outputs, labels)
    evidence = np.square(weighted_sum(weights, gradients))
    noise = weighted_sum(np.square(weights), np.square(gradients))
    if not loss.has_dispersion:
        # Rows that lack the rarer label by chance have tiny errors, all of one sign.
        noise = np.maximum(noise, weighted_sum(weights, curvatures))
    noise = _SIGNIFICANT**2 * noise
    share = np.where(evidence > noise, 1 - noise / np.where(evidence, evidence, 1), 0)
    # The classes' errors add up to zero, so they can only all shrink alike.
    return np.asarray(share.max()) if loss.has_coupled_outputs else share


def _shift(
    loss: Loss, outputs: Array, labels: Array, weights: Array, share: Array | float
) -> Array:
    """What to add to every output, to take this share of the mean error away."""
    # Coupled outputs all step at once, which would overshoot up to twice.
    damping = 0.5 if loss.has_coupled_outputs else 1.0
    shift = np.zeros(outputs.shape[1:])
    left = (1 - share) * weighted_sum(weights, loss.derivatives(outputs, labels)[0])
    for _ in range(_NEWTON_STEPS):
        gradients, curvatures = loss.derivatives(outputs + shift, labels)
        information = np.maximum(weighted_sum(weights, curvatures), np.finfo(float).tiny)
        step = -damping * (weighted_sum(weights, gradients) - left) / information
        shift = shift + np.clip(step, -loss.longest_step, loss.longest_step)
        if (np.abs(step) <= _SETTLED * np.abs(shift)).all():
            break
    return shift
