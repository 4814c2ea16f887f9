"""Divide a row's output among its columns, for any kind of model."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.features.schema import Schema
from manyhot.kernels.cpu.serving import TYPICAL_ID
from manyhot.models.learner import Scorer
from manyhot.models.losses.loss import Loss
from manyhot.serving.context import empty_rows, with_context

_NUMBERS_AT_ONCE = 1 << 20


class LargestEffects(NamedTuple):
    """What explains one output of each row. Its base, its effects and its rest add up to it."""

    bases: Array
    columns: Array  # by row and rank
    effects: Array  # by row and rank
    rests: Array
    classes: Array | None  # of several, the one that each row explains


class Explainer:
    """Finds columns' effects by scoring their typical values in their place. Threads may share it.

    Attributes:
        base: the output of a typical row. A row's own is that, its offset and its effects.
    """

    def __init__(self, schema: Schema, scorer: Scorer, *, is_additive: bool) -> None:
        self._scorer = scorer
        self._is_additive = is_additive
        self._columns = len(schema.columns)
        places = {name: place for place, name in enumerate(schema.names)}
        # The columns that each field is made of.
        self._members = [[places[name] for name in names] for names in schema.field_members]
        self._typical = scorer.stand_ins.typical_row()
        self.base: Array = scorer.outputs(self._typical)[0]

    def effects(self, batch: Batch) -> Array:
        """Each column's effect: by row and column, and then by output if the model has several."""
        batch = replace(batch, bases=None)
        effects = np.zeros((len(batch), self._columns, *self.base.shape))
        step = max(_NUMBERS_AT_ONCE // (len(self._members) * self.base.size), 1)
        add_effects = self._add_terms if self._is_additive else self._add_steps
        for start in range(0, len(batch), step):
            add_effects(batch.slice(start, start + step), effects[start : start + step])
        return effects

    def largest(self, batch: Batch, count: int, loss: Loss) -> list[LargestEffects]:
        """Each row's `count` largest effects, for each label. Of classes, for the likeliest."""
        rows = np.arange(len(batch))
        effects = self.effects(batch).reshape(len(batch), self._columns, loss.output_count)
        bases = batch.with_bases(np.tile(self.base, (len(batch), 1)))
        if loss.has_coupled_outputs:
            likeliest = (bases + effects.sum(1)).argmax(1)
            return [_largest(bases[rows, likeliest], effects[rows, :, likeliest], count, likeliest)]
        return [_largest(bases[:, k], effects[:, :, k], count) for k in range(loss.output_count)]

    def _add_terms(self, batch: Batch, effects: Array) -> None:
        """A cross's columns share its term evenly."""
        terms = self._fields_alone(batch) - self._fields_alone(self._typical)
        for field, members in enumerate(self._members):
            for column in members:
                effects[:, column] += terms[:, field] / len(members)

    def _fields_alone(self, batch: Batch) -> Array:
        fields = len(self._members)
        alone = _regrouped(batch, batch.examples * fields + batch.fields, len(batch) * fields)
        return self._scorer.outputs(alone).reshape(len(batch), fields, *self.base.shape)

    def _add_steps(self, batch: Batch, effects: Array) -> None:
        """Put the columns in one by one, from the first and again from the last, and average.

        That is the Shapley value wherever no more than two columns interact at a time.
        """
        whole = self._scorer.outputs(batch)
        both = Batch.join([*with_context(self._typical, batch)])
        examples, is_typical = both.examples, both.ids == TYPICAL_ID
        forwards = np.arange(self._columns)
        for order in (forwards, forwards[::-1]):
            steps = np.argsort(order)
            # A cross comes in with the last of its columns.
            step_of_field = np.array([steps[members].max() for members in self._members])
            step_of_feature = step_of_field[both.fields]
            before = self.base
            for step, column in enumerate(order[:-1]):
                is_kept = (step_of_feature <= step) != is_typical
                after = self._scorer.outputs(_only(both, examples, is_kept))
                effects[:, column] += (after - before) / 2
                before = after
            effects[:, order[-1]] += (whole - before) / 2


def _largest(
    bases: Array, effects: Array, count: int, classes: Array | None = None
) -> LargestEffects:
    """Those among one output's `effects`, which it overwrites."""
    columns = np.argsort(-np.abs(effects), axis=1, kind="stable")[:, :count]
    places = np.arange(len(columns))[:, None], columns
    largest = effects[places]
    effects[places] = 0
    return LargestEffects(bases, columns, largest, effects.sum(1), classes)


def _only(batch: Batch, examples: Array, is_kept: Array) -> Batch:
    """The same rows with some of their features."""
    kept = np.flatnonzero(is_kept)
    some = replace(batch, fields=batch.fields[kept], ids=batch.ids[kept], values=batch.values[kept])
    return _regrouped(some, examples[kept], len(batch))


def _regrouped(batch: Batch, examples: Array, count: int) -> Batch:
    """The batch's features as `count` rows. `examples` has each one's row, and never falls."""
    rows = empty_rows(count)
    np.cumsum(np.bincount(examples, minlength=count), out=rows.offsets[1:])
    return replace(rows, fields=batch.fields, ids=batch.ids, values=batch.values)
