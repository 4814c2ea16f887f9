"""Train a model on a log: settle the columns, choose the order of rows, learn, validate."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from manyhot.data.batch import Batch
from manyhot.data.features.crossing import Crossing
from manyhot.data.features.schema import Schema
from manyhot.data.rows import RowStream
from manyhot.errors import InputError
from manyhot.models.model import Model
from manyhot.training.crosses import search_crosses, without_searched_crosses
from manyhot.training.curve import Curve
from manyhot.training.first_look import sort_files_by_time
from manyhot.training.job import Job
from manyhot.training.plan import Order, Plan, make_plan
from manyhot.training.position import REFIT, SEARCH, STREAM, TOP_UP, Position, TrainingState
from manyhot.training.remarks.summary import remarks
from manyhot.training.resume import Checkpoints
from manyhot.training.rows.cached import CachedRows, cache_rows
from manyhot.training.rows.latest import NewestRows, needed_shift
from manyhot.training.rows.reading import RowCounts, TrainingRows, first_rows
from manyhot.training.rows.shares import in_common, next_on_all, share_of
from manyhot.training.start import StartingModel
from manyhot.training.stopping import EarlyStopping, likely_passes, most_passes
from manyhot.training.summary import summarise
from manyhot.training.trainer import Trainer

# Up to this share of held-out rows, learning just those on top does as well as starting anew.
_MOST_TO_TOP_UP = 0.1


class _SortedByLabelError(Exception):
    """The rows must be learned again, shuffled."""


def fit(
    job: Job, start: StartingModel | None = None, *, checkpoints: Checkpoints | None = None
) -> tuple[Model, dict[str, Any]]:
    """Train in memory. A model that `start` holds is used up: go on with the one returned."""
    start = start or StartingModel(job)
    resumed = checkpoints.load(start) if checkpoints else None
    if resumed:
        schema = without_searched_crosses(resumed.model.schema, job, start)
    else:
        schema = start.settle_columns()
    if job.options.shuffle is None and not job.partial:
        sort_files_by_time(job.log, schema)
    plan = make_plan(job, start, schema, resumed.position if resumed else None)
    trainer = Trainer(job.on_progress, checkpoints.saving if checkpoints else None)
    learning = _Learning(job, start, schema, trainer, resumed)
    del resumed

    outcome = None
    try:
        outcome = learning.learn(plan)
    except _SortedByLabelError:
        plan = replace(plan, order=Order.SHUFFLED, streams=False)
    # Outside the handler, whose traceback would keep the ruined model in memory.
    state, counts, cached = outcome or learning.learn(plan)

    model = state.model
    model.learner.finish()
    model.rows = start.rows + counts.rows
    model.curve = state.curve.points
    model.version = start.version
    inputs = [source.name for source in job.log.sources]
    model.provenance = start.provenance.after_training(inputs, start.version)
    earlier = start.earlier.schema if start.earlier else None
    summary = summarise(job, state, counts, cached)
    return model, summary | remarks(job, earlier, model, counts.sample)


@dataclass
class _Learning:
    """The two ways to learn a log. `resumed` serves the first attempt only."""

    job: Job
    start: StartingModel
    schema: Schema
    trainer: Trainer
    resumed: TrainingState | None

    def learn(self, plan: Plan) -> tuple[TrainingState, RowCounts, CachedRows | None]:
        if plan.streams:
            return *self._stream(plan), None
        cached = cache_rows(self.job, self.start, self.schema, plan)
        plan = replace(plan, hold_out=cached.hold_out)
        if cached.is_shuffled:
            plan = replace(plan, order=Order.SHUFFLED)
        self._check_labels(cached.counts, plan)
        if not len(cached.everything):
            raise InputError(f"--negative-rate left no row of {self.job.log.name} to learn from")
        if self.resumed:
            cached = cached.crossed(self.resumed.model.schema)
        elif plan.searches_crosses and cached.valid:
            samples = cached.training.sample, cached.valid.sample
            crossed = search_crosses(
                self.job, self.start, self.schema, *samples, len(cached.training)
            )
            cached = cached.crossed(crossed)
        state = self._search_and_refit(cached, plan)
        self._follow_latest_rows(state, cached, plan)
        return state, cached.counts, cached

    def _stream(self, plan: Plan) -> tuple[TrainingState, RowCounts]:
        """One pass, straight from the log."""
        job = self.job
        log = share_of(job.log, job.ranks, keep_order=True)
        newest = NewestRows(plan.newest_by) if plan.newest_by else None
        rows = TrainingRows(log, self.schema, self.start, job.options.negative_rate, newest)
        # The model in memory must not have learned half of a batch that is then refused.
        stream = RowStream([*rows.batches()] if job.partial else rows.batches())

        def sample(count: int) -> Batch:
            own, sizes = next_on_all(job.ranks, lambda: first_rows(stream, count))
            if not any(sizes):
                rows.counts(job.ranks)  # This says why there is no row.
            every = in_common([own] if own else [], sizes, job.ranks, self.schema, features=True)
            return first_rows(RowStream(every), count)

        schema = self.resumed.model.schema if self.resumed else self.schema
        if plan.searches_crosses and not self.resumed:
            rows_at_least = self.start.kind.streams_from or 0
            schema = search_crosses(job, self.start, schema, sample, None, rows_at_least)
        if schema != self.schema:
            stream = RowStream(map(Crossing(self.schema, schema), stream))
        state = self._take_resumed() or _begin(
            self.start.model(schema, sample, plan.weight_unit), STREAM, plan
        )
        every = RowStream(in_common(stream, None, job.ranks, schema))
        self.trainer.stream(state, every, lambda: rows.share_read)
        job.log.unread_columns = log.unread_columns
        state.curve.mark()
        counts = rows.counts(job.ranks)
        self._check_labels(counts, plan)
        if newest is not None:
            own = map(Crossing(self.schema, schema), newest.batches())
            _take_level_of(in_common(own, None, job.ranks, schema), state.model)
        return state, counts

    def _search_and_refit(self, cached: CachedRows, plan: Plan) -> TrainingState:
        """Make passes until validation stops improving, and then take in the held-out rows too."""
        training, everything = cached.training, cached.everything
        refits = self.job.options.refit and cached.held_out > 0
        anew = refits and cached.held_out > _MOST_TO_TOP_UP * len(everything)
        passes: int | None = plan.passes
        if cached.valid and self.job.options.epochs is None:
            passes = likely_passes(len(training))

        def fresh_model(*, again: bool) -> Model:
            return self.start.model(
                training.schema, training.sample, plan.weight_unit, again=again, passes=passes
            )

        state = self._take_resumed() or _begin(fresh_model(again=anew), SEARCH, plan)
        position = state.position
        if position.stage == SEARCH:
            self._search(state, cached, plan, keep_best=not anew)
            if anew or position.best_at < position.done:
                setup = state.model.learner.setup
                del state.model  # Two tables at once would double the peak memory.
                best = state.best
                state.model = Model.restore(best, setup) if best else fresh_model(again=False)
            if anew:
                state.model.learner.adopt(position.best_metrics)
            state.best = None
            position.stage = REFIT if anew else TOP_UP
            position.done = 0
        if anew:
            best_passes = position.best_at // len(training)
            self.trainer.make_passes(state, everything, best_passes * len(everything))
        elif refits:
            assert cached.valid is not None
            self.trainer.make_passes(state, cached.valid, len(cached.valid))
        return state

    def _search(
        self, state: TrainingState, cached: CachedRows, plan: Plan, *, keep_best: bool
    ) -> None:
        pass_rows = len(cached.training)
        passes = plan.passes
        if cached.valid and self.job.options.epochs is None:
            passes = self.start.kind.most_passes(pass_rows) or most_passes(pass_rows)
        limit = passes * pass_rows
        stopping = None
        if cached.valid:
            stopping = EarlyStopping(cached.valid, pass_rows, limit, state, keep_best=keep_best)
        self.trainer.make_passes(state, cached.training, limit, stopping)
        state.curve.mark()
        state.position.best_at = state.position.best_at or state.position.done

    def _follow_latest_rows(self, state: TrainingState, cached: CachedRows, plan: Plan) -> None:
        """Unless they were learned last, or the user has said that it means nothing."""
        options = self.job.options
        # A pass that starts anew follows the latest rows as the first does.
        repeated = state.position.best_at > len(cached.training)
        repeated &= not self.start.kind.averages_passes
        held_out_others = cached.held_out > 0 and not plan.holds_out_end
        was_mixed = cached.is_shuffled or held_out_others or repeated
        were_last = not was_mixed and plan.newest_by is None
        is_as_validated = cached.valid is not None and not options.refit
        if were_last or is_as_validated or options.shuffle or cached.latest is None:
            return
        _take_level_of(cached.latest.read(), state.model)

    def _check_labels(self, counts: RowCounts, plan: Plan) -> None:
        job, name = self.job, self.job.log.name
        if job.partial:
            return
        # A short log of one label may follow earlier training; a long one is half a sorted log.
        if counts.one_sided and (not self.start.rows or counts.is_sorted):
            thinned = " that --negative-rate kept" if job.options.negative_rate < 1 else ""
            raise InputError(
                f"every row of {name}{thinned} has the same label in {counts.one_sided[0]!r}; "
                "a model needs rows of another class too"
            )
        if plan.order is Order.KEPT_UNLESS_SORTED and counts.is_sorted:
            raise _SortedByLabelError
        if plan.order is Order.KEPT and counts.is_sorted:
            raise InputError(
                f"the rows of {name} are sorted or grouped by label, which would ruin the model; "
                "pass --shuffle, which goes through temporary files"
            )

    def _take_resumed(self) -> TrainingState | None:
        resumed, self.resumed = self.resumed, None
        return resumed


def _take_level_of(latest: Iterable[Batch], model: Model) -> None:
    learner = model.learner
    # As they were learned. With thinned negatives weighted up, memorising would look like a shift.
    thinning = -math.log(learner.baseline.negative_rate)
    scored = (
        (learner.outputs_for_learned(batch) + thinning, batch.labels, batch.weights)
        for batch in latest
    )
    learner.shift(needed_shift(model.loss, scored))


def _begin(model: Model, stage: str, plan: Plan) -> TrainingState:
    position = Position(stage, plan.order is Order.SHUFFLED, plan.hold_out)
    return TrainingState(model, position, Curve(model.loss, list(model.curve)))
