"""When to validate, and when to stop."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from manyhot.data.batch import Batch
from manyhot.models.kinds import saved_kind
from manyhot.models.metrics import Metrics
from manyhot.models.typical import set_stand_ins
from manyhot.training.level import Level
from manyhot.training.rows.cached import RowSubset
from manyhot.training.rows.reading import unthinned
from manyhot.training.state import TrainingState

# The most passes: enough to learn these many rows, within these bounds.
_MAX_ROWS_LEARNED = 30_000_000
_MIN_PASSES = 2
_MAX_PASSES = 30
_MIN_ROWS_LEARNED = 300_000
_MAX_PASSES_ON_SMALL_LOG = 100

LARGE_LOG = 200_000
_MAX_CHECKS_PER_PASS = 8
# Validating is to take at most half as many rows as learning.
_LEARNED_PER_VALIDATED = 2
# A gain counts from this share of the loss, over the root of the validation rows.
_LEAST_GAIN = 0.05
# A few validation rows would pick dozens of passes by chance. So further ones are kept only for up
# to this share of the loss, and for less the nearer the rows are to enough.
_GAIN_ON_FEW_ROWS = 0.025
_ENOUGH_ROWS = 1000
# Where passes are averaged, one more seldom does harm. A loss counts as higher only from this.
_LEAST_HARM = 0.5
_LEAST_PATIENCE_ROWS = 20_000


def most_passes(rows: int) -> int:
    usual = min(_MAX_ROWS_LEARNED // rows, _MAX_PASSES)
    for_small_log = min(_MIN_ROWS_LEARNED // rows, _MAX_PASSES_ON_SMALL_LOG)
    return max(usual, for_small_log, _MIN_PASSES)


def likely_passes(rows: int) -> int | None:
    """A large log soon stops gaining. Of a small one there is no telling."""
    return _MIN_PASSES if rows >= LARGE_LOG else None


@dataclass
class EarlyStopping:
    """The judge of a search. It validates after each pass, and on a large log within later ones.

    `limit` is the most rows that the search may learn. With `keep_best`, a model that is the best
    so far is set aside before more is learned. `typical` are the latest rows that it learns.
    """

    valid: RowSubset
    typical: Level
    pass_rows: int
    limit: int
    state: TrainingState
    keep_best: bool
    has_stopped: bool = False

    def __post_init__(self) -> None:
        pass_rows = self.pass_rows
        self._averages = saved_kind(self.state.model.kind).averages_passes
        if self._averages:
            checks = patience_passes = 1
        elif pass_rows >= LARGE_LOG:
            affordable = pass_rows // (_LEARNED_PER_VALIDATED * len(self.valid))
            checks = min(max(affordable, 1), _MAX_CHECKS_PER_PASS)
            patience_passes = 1
        else:
            # A small log's validation loss wanders, and its passes are cheap.
            checks = 1
            patience_passes = 2
        self._interval = math.ceil(pass_rows / checks)
        self._patience = max(pass_rows * patience_passes, _LEAST_PATIENCE_ROWS)

    def rows_to_check(self) -> int:
        number, within = divmod(self.state.position.done, self.pass_rows)
        left = self.pass_rows - within
        return min(self._interval - within % self._interval, left) if number else left

    def check(self) -> None:
        state, position = self.state, self.state.position
        set_stand_ins(state.model.learner, self.typical.batches(state.model))
        tuned = state.model.learner.tune(self._valid_rows())
        metrics = Metrics(state.model.loss)
        for batch in self._valid_rows():
            metrics.add(state.model.learner.outputs(batch), batch.labels, batch.weights)
        loss = metrics.loss
        assert loss is not None
        state.curve.mark(loss)
        best = math.inf if position.best_loss is None else position.best_loss
        if position.done % self.pass_rows:
            # Rates are high early in a pass, so a worse loss means overfitting only if it rises.
            earlier = position.mid_pass_loss
            self.has_stopped = earlier is not None and loss > max(earlier, best)
            position.mid_pass_loss = loss
            return
        position.mid_pass_loss = None
        noise = 1 / math.sqrt(len(self.valid))
        to_gain = best * (1 - _LEAST_GAIN * noise)
        to_be_best = best * (1 - _GAIN_ON_FEW_ROWS * max(1 - len(self.valid) / _ENOUGH_ROWS, 0))
        if self._averages:
            to_gain = to_be_best = best * (1 + _LEAST_HARM * noise)
        if loss < to_gain:
            position.gained_at = position.done
        self.has_stopped = position.done - position.gained_at >= self._patience
        if loss < to_be_best:
            position.best_at = position.done
            position.best_loss = min(loss, best)
            position.best_metrics = metrics.headline() | tuned
            if self.keep_best and position.done < self.limit and not self.has_stopped:
                state.best = state.model.set_aside()

    def _valid_rows(self) -> Iterator[Batch]:
        for batch in self.valid.read():
            yield replace(batch, weights=unthinned(batch, self.valid.negative_rate))
