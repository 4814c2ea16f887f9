"""Passes over a log: early stopping, refitting, and the place to resume from."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from manyhot.data.batch import Batch
from manyhot.data.rows import RowStream
from manyhot.models.metrics import metrics_for
from manyhot.models.model import Model, Snapshot, restore
from manyhot.models.targets import unthinned
from manyhot.progress import Progress, Report
from manyhot.training.curve import Curve
from manyhot.training.options import Training
from manyhot.training.rows import Feed, Split, sample_of
from manyhot.training.start import Origin

STREAM, SEARCH, REFIT, TOP_UP = "stream", "search", "refit", "top up"
_ENDLESS = 2**62
# A gain counts from this share of the loss, over the root of the validation rows.
_LEAST_GAIN = 0.05
_LARGE_LOG = 200_000
_PASSES_WITHOUT_VALIDATION = 5


@dataclass
class Place:
    """`done` counts the rows learned in this stage, over all its passes."""

    stage: str
    done: int = 0
    best_at: int = 0
    gained_at: int = 0
    best_loss: float | None = None
    mid_pass_loss: float | None = None
    best_metrics: dict[str, Any] = field(default_factory=dict)


@dataclass
class RunState:
    """All that a checkpoint needs, since the order of the rows follows from the seed."""

    model: Model
    place: Place
    curve: Curve
    best: Snapshot | None = None


class Run:
    """`save` is called each time that `save_every` more rows have been learned."""

    def __init__(
        self,
        origin: Origin,
        training: Training,
        report: Report,
        *,
        overlap: bool,
        save: Callable[[RunState], None] | None = None,
        save_every: int | None = None,
    ) -> None:
        self._origin, self._training, self._report, self._overlap = (
            origin,
            training,
            report,
            overlap,
        )
        self._save, self._save_every = save, save_every
        self._unsaved = 0
        self.state: RunState

    def stream(self, feed: Feed, resumed: RunState | None) -> None:
        """One pass, straight from the log."""
        rows = RowStream(feed.batches())

        def sample() -> Batch:
            if rows.sample(1, 1) is None:
                feed.check_has_rows()
            return sample_of(rows)

        self.state = resumed or self._begin(self._origin.model(self._origin.schema, sample), STREAM)
        self._pass(rows, _ENDLESS, lambda: feed.share)
        self.state.curve.mark()

    def search(self, split: Split, resumed: RunState | None) -> None:
        """Learn until validation stops improving, and then take in the held-out rows too."""
        size, held = split.training_rows, split.all_rows - split.training_rows
        refit = self._training.refit and held > 0
        # On a large log, learning the few held-out rows on top does as well in half the time.
        anew = refit and held * 10 > split.all_rows

        def start(*, again: bool) -> Model:
            return self._origin.model(split.schema, split.sample, again=again)

        state = self.state = resumed or self._begin(start(again=anew), SEARCH)
        place = state.place
        if place.stage == SEARCH:
            limit = size * self._most_passes(split)
            judge = _Judge(split, state, limit, keep_best=not anew) if split.valid_rows else None
            self._passes(split.training, size, limit, judge)
            state.curve.mark()
            place.best_at = place.best_at or place.done
            if anew or place.best_at < place.done:
                del state.model  # Two tables at once would double the peak memory.
                best, state.best = state.best, None
                device, ranks = self._training.device, self._training.ranks
                state.model = restore(best, device, ranks=ranks) if best else start(again=False)
            place.stage, place.done, state.best = REFIT if anew else TOP_UP, 0, None
        if anew:
            self._passes(split.everything, split.all_rows, place.best_at // size * split.all_rows)
        elif refit:
            self._passes(split.valid, held, held)

    def _begin(self, model: Model, stage: str) -> RunState:
        return RunState(
            model, Place(stage), Curve(metrics_for(model.schema.loss), list(model.curve))
        )

    def _most_passes(self, split: Split) -> int:
        rows, training = split.training_rows, self._training
        if training.epochs is not None:
            return training.epochs
        if split.valid_rows:
            return max(min(30_000_000 // rows, 30), min(300_000 // rows, 100), 2)
        return _PASSES_WITHOUT_VALIDATION if split.hold_out else 1

    def _passes(
        self,
        read: Callable[[int], Iterable[Batch]],
        size: int,
        limit: int,
        judge: "_Judge | None" = None,
    ) -> None:
        place = self.state.place

        def share() -> float:
            return place.done % size / size if judge else place.done / limit

        while place.done < limit and not (judge and judge.has_stopped):
            self._pass(RowStream(read(place.done // size)), size, share, judge)

    def _pass(
        self,
        rows: RowStream,
        size: int,
        share: Callable[[], float | None],
        judge: "_Judge | None" = None,
    ) -> None:
        """Pauses fall between the steps that would be taken anyway, so they change no result."""
        state, place, learner = self.state, self.state.place, self.state.model.learner
        number, skipped = divmod(place.done, size)
        for _ in rows.take(skipped):
            self._report(Progress("Resuming", place.done))
        end, fresh = (number + 1) * size, number == 0
        title = "Training" if place.stage in (STREAM, SEARCH) else "Refitting"
        title += f", pass {number + 1}" if judge else ""
        while place.done < end:
            to_check = judge.rows_to_check() if judge else _ENDLESS
            to_save = self._save_every - self._unsaved if self._save_every else _ENDLESS
            count, before = end - place.done, place.done
            if min(to_check, to_save) < min(count, _ENDLESS // 2):
                count = min(learner.whole_steps(min(to_check, to_save), fresh=fresh), count)
            span = None if place.stage == STREAM else (end - place.done, size)
            how = {"fresh": fresh, "overlap": self._overlap}
            for batch, outputs in learner.learn(rows.take(count), span=span, **how):
                place.done += len(batch)
                if place.stage in (STREAM, SEARCH):
                    weights = unthinned(batch, learner.targets.negative_rate)
                    state.curve.add(outputs, batch.labels, weights, fresh=fresh)
                self._report(Progress(title, place.done, share(), state.curve.progressive.loss))
            if place.done - before < count:
                return
            if judge and count >= to_check:
                judge.check()
                if judge.has_stopped:
                    return
            self._unsaved += count
            if self._save and count >= to_save:
                self._save(state)
                self._unsaved = 0


class _Judge:
    """Validates after each pass. On a large log it also looks within the later ones."""

    def __init__(self, split: Split, state: RunState, limit: int, *, keep_best: bool) -> None:
        self._split, self._state, self._limit, self._keep_best = split, state, limit, keep_best
        size = self._size = split.training_rows
        checks = min(max(size // (2 * split.valid_rows), 1), 8) if size >= _LARGE_LOG else 1
        self._interval = math.ceil(size / checks)
        # A small log's validation loss wanders, and its passes are cheap.
        self._patience = max(size * (1 if size >= _LARGE_LOG else 2), 20_000)
        self.has_stopped = False

    def rows_to_check(self) -> int:
        number, within = divmod(self._state.place.done, self._size)
        left = self._size - within
        return min(self._interval - within % self._interval, left) if number else left

    def check(self) -> None:
        state, place = self._state, self._state.place
        metrics = metrics_for(state.model.schema.loss)
        for batch in self._split.valid():
            weights = unthinned(batch, self._split.valid_negative_rate)
            metrics.add(state.model.learner.logits(batch), batch.labels, weights)
        loss, earlier = metrics.loss, place.mid_pass_loss
        assert loss is not None
        state.curve.mark(loss)
        best = math.inf if place.best_loss is None else place.best_loss
        if place.done % self._size:
            # Rates are high early in a pass, so a worse loss means overfitting only if it rises.
            self.has_stopped = earlier is not None and loss > max(earlier, best)
            place.mid_pass_loss = loss
            return
        if loss < best * (1 - _LEAST_GAIN / math.sqrt(self._split.valid_rows)):
            place.gained_at = place.done
        self.has_stopped, place.mid_pass_loss = place.done - place.gained_at >= self._patience, None
        if loss < best:
            place.best_at, place.best_loss, place.best_metrics = place.done, loss, metrics.summary()
            if self._keep_best and place.done < self._limit and not self.has_stopped:
                state.best = Snapshot.of(state.model)
