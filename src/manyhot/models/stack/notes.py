"""What the network is told of each ID: its weight, the mean of its own labels, and how rare it is.

A row of `beliefs` here is the linear model's, followed by the `columns`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.jit import kernel
from manyhot.models.linear.common import Common
from manyhot.models.linear.layout import KernelRows
from manyhot.models.losses.loss import Loss

# An ID's mean label is as if this many rows at the overall mean had come first.
_PRIOR_ROWS = np.float32(0.3)
# Below these, a spread in a weight, a mean label and a familiarity is taken for noise.
_LEAST_SPREADS = 0.075, 0.6, 1.5
# In the place of a familiarity, this says that the ID's stand-in is to be read instead.
NO_NOTE = -1.0


def tally_columns(outputs: int) -> dict[str, int]:
    """An ID's tally is the sum of its rows' labels for each output, and their weight."""
    return {"label_sums": outputs, "seen": 1}


def note_width(outputs: int) -> int:
    return 2 * outputs + 1


def least_spreads(outputs: int) -> Array:
    """One for each number of a note."""
    return np.repeat(_LEAST_SPREADS, [outputs, outputs, 1])


@dataclass(frozen=True)
class Tallies:
    """It keeps the tallies and makes notes of them. Labels and outputs are in `Common.units`.

    Attributes:
        total: the tally of all rows.
    """

    loss: Loss
    total: Array

    @staticmethod
    def new(loss: Loss) -> "Tallies":
        return Tallies(loss, np.append(loss.link(np.zeros(loss.output_count)), 1.0))

    @property
    def means(self) -> Array:
        means: Array = self.total[:-1] / self.total[-1]
        return means

    def notes(self, common: Common, fields: Array, beliefs: Array, share_seen: float) -> Array:
        """A note for each ID. That of an ID with no rows is all zeros.

        `share_seen` is the share of all rows that is in the tallies so far. Counts are projected to
        the end, so that they mean the same in training and in scoring.
        """
        outputs = self.loss.output_count
        evidence, precision, sums = (beliefs[:, n * outputs :][:, :outputs] for n in range(3))
        seen = beliefs[:, 3 * outputs, None]
        means = self.means.astype(np.float32)
        own_means = (sums + _PRIOR_ROWS * means) / (seen + _PRIOR_ROWS)
        notes = np.empty((len(beliefs), note_width(outputs)), np.float32)
        notes[:, :outputs] = common.weights(fields, evidence, np.maximum(precision, 0))
        notes[:, outputs:-1] = self.loss.unlink(own_means) - self.loss.unlink(means)
        notes[:, -1:] = np.log1p(seen / np.float32(share_seen))
        return notes

    def add(self, examples: Sequence[KernelRows], beliefs: Array) -> Array:
        """Add some rows to their IDs' tallies. Returns what they add to the total."""
        outputs = self.loss.output_count
        level = self.loss.unlink(self.means)
        labels = np.concatenate([rows.labels for rows in examples])
        # By way of the gradient, a class becomes a 1 among zeros, and an empty label the mean.
        gradients, _ = self.loss.derivatives(np.tile(level, (len(labels), 1)), labels)
        terms = np.ones((len(gradients), outputs + 1), np.float32)
        terms[:, :-1] = self.loss.link(level) - gradients
        terms *= np.concatenate([rows.weights for rows in examples])[:, None]
        # Apart at first, since one row would add nothing to millions in float32.
        added = np.zeros((len(beliefs), outputs + 1), np.float32)
        first = 0
        for rows in examples:
            own = terms[first : (first := first + len(rows.labels))]
            _add_by_id(rows.offsets, rows.places, rows.values, own, added)
        _add_columns(added, 2 * outputs, beliefs)
        to_total: Array = np.einsum("rk->k", terms, dtype=np.float64)
        return to_total


@kernel
def _add_by_id(offsets: Array, places: Array, values: Array, terms: Array, sums: Array) -> None:
    for row in range(len(terms)):
        for column in range(np.uint64(terms.shape[1])):
            term = terms[row, column]
            for i in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
                if values[i] != 0:
                    sums[np.uint64(places[i]), column] += term


@kernel
def _add_columns(added: Array, first: int, matrix: Array) -> None:
    for row in range(len(added)):
        for column in range(np.uint64(added.shape[1])):
            matrix[row, np.uint64(first) + column] += added[row, column]
