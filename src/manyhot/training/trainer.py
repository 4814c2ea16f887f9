"""Feed rows to a learner, pass after pass, with pauses to validate and to save."""

import sys
from collections.abc import Callable

from manyhot.data.rows import RowStream
from manyhot.models.learner import Pass
from manyhot.progress import OnProgress, Progress
from manyhot.training.resume import Checkpoints
from manyhot.training.rows.cached import RowSubset
from manyhot.training.rows.reading import unthinned
from manyhot.training.state import SEARCH, STREAM, TrainingState
from manyhot.training.stopping import EarlyStopping

_NEVER = sys.maxsize


class Trainer:
    """The loop that moves a `TrainingState` on from wherever that stands."""

    def __init__(self, on_progress: OnProgress, checkpoints: Checkpoints | None) -> None:
        self._on_progress = on_progress
        self._checkpoints = checkpoints
        self._every = (checkpoints and checkpoints.every) or _NEVER
        self._unsaved = 0

    def make_passes(
        self,
        state: TrainingState,
        rows: RowSubset,
        limit: int,
        stopping: EarlyStopping | None = None,
    ) -> None:
        """Learn until the stage has had `limit` rows, or validation stops it."""
        position = state.position

        def share_done() -> float:
            return position.done % len(rows) / len(rows) if stopping else position.done / limit

        while position.done < limit and not (stopping and stopping.has_stopped):
            stream = RowStream(rows.read(position.done // len(rows)))
            may_repeat = limit > len(rows)
            self.finish_pass(state, stream, share_done, len(rows), stopping, may_repeat=may_repeat)

    def finish_pass(
        self,
        state: TrainingState,
        rows: RowStream,
        share_done: Callable[[], float | None],
        pass_rows: int | None = None,
        stopping: EarlyStopping | None = None,
        *,
        may_repeat: bool = False,
    ) -> None:
        """Learn the rest of a pass, whose length need not be known.

        Pauses fall between the steps that would be taken anyway, so they change no result.
        """
        position, learner = state.position, state.model.learner
        number, learned = divmod(position.done, pass_rows or _NEVER)
        for _ in rows.take(learned):
            self._on_progress(Progress("Resuming", position.done))
        is_refit = position.stage not in (STREAM, SEARCH)
        title = "Refitting" if is_refit else "Training"
        if stopping:
            title += f", pass {number + 1}"

        while left := (pass_rows or _NEVER) - learned:
            where = Pass(number, pass_rows, left if pass_rows else None, may_repeat)
            to_check = stopping.rows_to_check() if stopping else _NEVER
            to_save = self._every - self._unsaved
            count = left
            if (to_pause := min(to_check, to_save)) < left:
                count = min(learner.rows_to_pause(to_pause, where), left)
            before = position.done
            for batch, outputs in learner.learn(rows.take(count), where):
                position.done += len(batch)
                if not is_refit:
                    weights = unthinned(batch, learner.baseline.negative_rate)
                    state.curve.add(outputs, batch.labels, weights, first_pass=where.is_first)
                loss = state.curve.progressive.loss
                self._on_progress(Progress(title, position.done, share_done(), loss))
            if position.done - before < count:
                return  # The stream has ended.
            learned += count
            if stopping and count >= to_check:
                stopping.check()
                if stopping.has_stopped:
                    return
            self._unsaved += count
            if self._checkpoints and count >= to_save:
                self._checkpoints.save(state)
                self._unsaved = 0
