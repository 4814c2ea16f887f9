"""Feed rows to a learner, pass after pass, with pauses to validate and to save."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

from manyhot.data.rows import RowStream
from manyhot.models.learner import Pass
from manyhot.progress import OnProgress, Progress
from manyhot.training.position import SEARCH, STREAM, TrainingState
from manyhot.training.rows.cached import Rows
from manyhot.training.rows.reading import unthinned
from manyhot.training.stopping import EarlyStopping

_NEVER = sys.maxsize


@dataclass(frozen=True)
class Saving:
    """A checkpoint is saved each time that `every` more rows have been learned."""

    save: Callable[[TrainingState], None]
    every: int


class Trainer:
    """It moves a `TrainingState` on from wherever that stands."""

    def __init__(self, on_progress: OnProgress, saving: Saving | None) -> None:
        self._on_progress = on_progress
        self._saving = saving
        self._unsaved = 0

    def stream(
        self, state: TrainingState, rows: RowStream, share_read: Callable[[], float | None]
    ) -> None:
        """One pass over rows whose number is not known."""
        self._finish_pass(state, rows, None, share_read, None, may_repeat=False)

    def make_passes(
        self, state: TrainingState, rows: Rows, limit: int, stopping: EarlyStopping | None = None
    ) -> None:
        """Learn until the stage has had `limit` rows, or validation stops it."""
        position = state.position

        def share_done() -> float:
            return position.done % len(rows) / len(rows) if stopping else position.done / limit

        while position.done < limit and not (stopping and stopping.has_stopped):
            stream = RowStream(rows.read(position.done // len(rows)))
            may_repeat = limit > len(rows)
            self._finish_pass(state, stream, len(rows), share_done, stopping, may_repeat=may_repeat)

    def _finish_pass(
        self,
        state: TrainingState,
        rows: RowStream,
        pass_rows: int | None,
        share_done: Callable[[], float | None],
        stopping: EarlyStopping | None,
        *,
        may_repeat: bool,
    ) -> None:
        """Pauses fall between the steps that would be taken anyway, so they change no result."""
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
            to_save = self._saving.every - self._unsaved if self._saving else _NEVER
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
            if self._saving and count >= to_save:
                self._saving.save(state)
                self._unsaved = 0
