"""The linear model on several ranks.

Each rank learns its own rows of a round on borrowed beliefs, and sends what it changed to the
IDs' owners, who add it up. Evidence and precision are sums over rows, so that is nearly what one
process would find, as long as a round is short beside the rows before it.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.rows import RowStream
from manyhot.models.learner import Pass, Setup
from manyhot.models.linear.keys import Keys, find_keys
from manyhot.models.linear.layout import Examples
from manyhot.models.linear.learner import STEP_ROWS, LinearLearner, Watch
from manyhot.models.linear.priors import next_stretch
from manyhot.models.linear.scorer import sum_rows

# A round has this share of the rows before it. At an eighth, learning diverges.
_ROWS_PER_ROUND_ROW = 64
_LEAST_ROUND_ROWS = 8
_REQUEST = np.dtype([("id", "i8"), ("field", "i4"), ("repeats", "i4")])


@dataclass(frozen=True)
class _Exchange:
    """Beliefs borrowed from their owners, and what each owner needs to take the changes back.

    Attributes:
        order: sorts the borrower's keys by owner.
        lent: the owner's rows, borrower after borrower.
    """

    beliefs: Array
    order: Array
    sent: Array
    received: Array
    lent: Array


class ShardedLearner(LinearLearner):
    """It takes batches as `training.rows.shares.in_common` gives them."""

    def learn(
        self, batches: Iterable[Batch], where: Pass, watch: Watch | None = None
    ) -> Iterator[tuple[Batch, Array]]:
        self._enter(where)
        rows = RowStream(batches)
        known = where.rows_known(self.baseline.rows)
        while batch := rows.next(self._round_rows(known, where)):
            yield batch, self._learn_together(batch, where, watch)
            known += 0 if where.repeats else len(batch)

    def rows_to_pause(self, rows: int, where: Pass) -> int:
        known, total = where.rows_known(self.baseline.rows), 0
        while total < rows:
            total += self._round_rows(known + (0 if where.repeats else total), where)
        return total

    def beliefs_about(self, keys: Keys) -> Array:
        return self._borrow(keys, counting=False).beliefs

    def outputs(self, batch: Batch) -> Array:
        chosen, own = batch.own_rows()
        keys = find_keys(own)
        evidence, precision = self.beliefs.split(self.beliefs_about(keys))
        weights = self.common.weights(keys.fields, evidence, precision.clip(min=0))
        weights = weights[keys.places]
        self.common.stand_ins.fill(own, precision[keys.places, 0] >= 0, weights)
        sums = np.zeros((len(batch), self._output_count))
        sums[chosen] = sum_rows(own, weights)
        sums = self.setup.ranks.all_reduce(sums)
        outputs: Array = self.common.biases + sums * self.common.units.output_unit
        return batch.with_bases(self.loss.shaped(outputs))

    def _round_rows(self, rows: int, where: Pass) -> int:
        """A power of two, which ends the round where a step or a stretch ends."""
        wanted = max(rows // _ROWS_PER_ROUND_ROW, _LEAST_ROUND_ROWS)
        size = min(1 << (wanted.bit_length() - 1), self._step_rows, STEP_ROWS)
        if where.repeats:
            return size
        return min(size - rows % size, self._step_rows - rows % self._step_rows)

    def _learn_together(self, batch: Batch, where: Pass, watch: Watch | None) -> Array:
        rows_before, labels, weights, bases = self._targets(batch, where)
        ages = self._ages(rows_before, len(batch), where)
        chosen, own = batch.own_rows()
        keys = find_keys(own)
        exchange = self._borrow(keys, counting=where.is_first)
        beliefs = exchange.beliefs.copy()
        features = own.offsets, own.fields, keys.places, own.values
        examples = Examples(*features, labels[chosen], weights[chosen], bases[chosen])
        if watch:
            watch(examples, keys, beliefs)
        shared = self.common.shared
        before = shared.outputs.copy(), shared.prior_slopes.copy()
        own_outputs = np.empty((len(own), self._output_count))
        scratch = self._scratch(own)

        is_step_due = False
        start = rows_before
        end_of_round = rows_before + len(batch)
        while start < end_of_round:
            end, tunes_priors, ends_in_step = end_of_round, False, False
            if where.is_first:
                end, tunes_priors, ends_in_step = next_stretch(start)
            first, last = chosen.searchsorted([start - rows_before, end - rows_before]).tolist()
            self._update(
                first,
                last,
                examples,
                beliefs,
                shared,
                ages[chosen],
                tunes_priors,
                scratch,
                own_outputs,
            )
            is_step_due |= ends_in_step and end <= end_of_round
            start = end

        self._give_back(exchange, beliefs - exchange.beliefs)
        outputs = np.zeros((len(batch), self._output_count))
        outputs[chosen] = own_outputs
        self._add_up([shared.outputs, shared.prior_slopes, outputs], [*before, 0.0])
        if is_step_due:
            self.common.step()
        if where.is_first and self.baseline.rows % self._step_rows == 0:
            self._end_step(self.baseline.rows)
        return self._finished(outputs, batch)

    def _borrow(self, keys: Keys, *, counting: bool) -> _Exchange:
        ranks = self.setup.ranks
        owners = ranks.owners(keys.fields, keys.ids)
        # NumPy sorts narrow integers in linear time.
        order = owners.astype(np.min_scalar_type(ranks.size)).argsort(kind="stable")
        requests = np.empty(len(order), _REQUEST)
        requests["id"] = keys.ids[order]
        requests["field"] = keys.fields[order]
        requests["repeats"] = keys.repeats[order]
        sent = np.bincount(owners, minlength=ranks.size)
        received = ranks.announce("a round of the linear model", sent)
        asked = ranks.all_to_all(requests, sent, received)

        # One borrower's IDs are distinct, as a lookup needs.
        columns = [np.ascontiguousarray(asked[name]) for name in ("field", "id", "repeats")]
        lent = np.concatenate(
            [
                self.beliefs.find(*(column[piece] for column in columns), counting=counting)
                for piece in _pieces(received)
            ]
        )
        answers = ranks.all_to_all(self.beliefs.read(lent), received, sent)
        beliefs = np.empty_like(answers)
        _as_records(beliefs)[order] = _as_records(answers)
        return _Exchange(beliefs, order, sent, received, lent)

    def _give_back(self, exchange: _Exchange, changes: Array) -> None:
        changes = changes.take(exchange.order, 0)
        arrived = self.setup.ranks.all_to_all(changes, exchange.sent, exchange.received)
        self.beliefs.add(exchange.lent, arrived)

    def _add_up(self, arrays: list[Array], starts: list[Array | float]) -> None:
        """Give each array the changes that all ranks have made to it, in one exchange."""
        pairs = list(zip(arrays, starts, strict=True))
        changes = np.concatenate([(array - start).ravel() for array, start in pairs])
        totals = self.setup.ranks.all_reduce(changes)
        pieces = _pieces(np.array([array.size for array in arrays]))
        for (array, start), piece in zip(pairs, pieces, strict=True):
            array[:] = start + totals[piece].reshape(array.shape)


def learner_class(setup: Setup) -> type[LinearLearner]:
    return LinearLearner if setup.ranks.size == 1 else ShardedLearner


def _pieces(sizes: Array) -> list[slice]:
    return [slice(*span) for span in itertools.pairwise([0, *sizes.cumsum().tolist()])]


def _as_records(matrix: Array) -> Array:
    """Each row as one element, which NumPy moves far quicker."""
    return matrix.view(np.dtype((np.void, matrix.shape[1] * matrix.itemsize)))[:, 0]
