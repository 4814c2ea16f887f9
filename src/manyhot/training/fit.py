"""Train a model on a log: settle the columns, choose the order of rows, learn, validate."""

import math
from dataclasses import replace
from typing import Any

from manyhot.data.batch import Batch
from manyhot.data.features.crossing import Crossing
from manyhot.data.rows import RowStream
from manyhot.errors import InputError
from manyhot.models.losses import loss_of
from manyhot.models.model import Model
from manyhot.models.settings import NO_CLOCK
from manyhot.models.typical import set_stand_ins
from manyhot.threads import divide
from manyhot.training.crosses import search_crosses, without_searched_crosses
from manyhot.training.level import Level
from manyhot.training.plan import Plan, make_plan, revised
from manyhot.training.resume import Checkpoints
from manyhot.training.rows.cached import CachedRows, cache_rows
from manyhot.training.rows.order import is_sorted_by_label, sort_files_by_time
from manyhot.training.rows.reading import RowCounts, TrainingRows, first_rows
from manyhot.training.rows.shares import in_common, next_on_all, share_of
from manyhot.training.start import StartingModel
from manyhot.training.state import REFIT, SEARCH, STREAM, TOP_UP, Curve, Position, TrainingState
from manyhot.training.stopping import EarlyStopping, likely_passes, most_passes
from manyhot.training.summary import Outcome, summarise
from manyhot.training.trainer import Trainer

# Up to this share of held-out rows, learning just those on top does as well as starting anew.
_MOST_TO_TOP_UP = 0.1
# This much of a stream is kept in a temporary file, in case that its order misleads.
_MAX_KEPT_OF_STREAM = 1 << 30
# The log of the chance below which a run of one label cannot be that of earlier training.
_IMPOSSIBLE = -30


def fit(
    start: StartingModel, checkpoints: Checkpoints | None = None
) -> tuple[Model, dict[str, Any]]:
    """Train in memory. A model that `start` holds is used up: go on with the one returned."""
    job = start.job
    learning = _Learning(start, checkpoints)
    outcome = learning.learn()
    model, counts = outcome.state.model, outcome.counts
    model.learner.finish()
    if counts.kept:
        typical = learning.level(counts)
        set_stand_ins(model.learner, typical.batches(model))
        is_as_validated = outcome.cached and outcome.cached.valid and not job.options.refit
        if not job.partial and not is_as_validated:
            outcome.level, outcome.over_constant = typical, typical.give_to(model, start.rows)
    model.rows = start.rows + counts.rows
    model.curve = outcome.state.curve.points
    model.digest = start.digest
    inputs = [source.name for source in job.log.sources]
    model.provenance = start.provenance.after_training(inputs, start.digest)
    if start.ripe:
        # No earlier row will be learned from now on, whichever file it is in.
        until = start.ripe.until
        model.provenance = replace(model.provenance, learned_until=until, partly_learned=())
    return model, summarise(start, outcome)


class _Learning:
    """The two ways to learn a log. `resumed` serves the first attempt only."""

    def __init__(self, start: StartingModel, checkpoints: Checkpoints | None) -> None:
        self.start = start
        self.job = start.job
        self.trainer = Trainer(start.job.on_progress, checkpoints)
        self.resumed = resumed = checkpoints.load(start) if checkpoints else None
        self.schema = (
            without_searched_crosses(resumed.model.schema, start) if resumed else start.schema
        )

    def learn(self) -> Outcome:
        job, start = self.job, self.start
        if job.options.shuffle is None and not job.partial and start.settings.time != NO_CLOCK:
            sort_files_by_time(job.log, self.schema)
        plan = make_plan(start, self.schema, self.resumed.position if self.resumed else None)
        if not plan.streams:
            return self._from_cache(plan)
        state, counts = self._stream(plan)
        changed = revised(plan, start, self.schema, counts.sample)
        if changed == plan:
            return Outcome(state, plan, counts)
        if not self.job.log.can_repeat:
            raise InputError(
                f"the labels of {self.job.log.name} move with the order of its rows, and it is too "
                "long a stream to learn again; pass --shuffle, which goes through temporary files, "
                "or --no-shuffle if that order is one of time"
            )
        del state, counts  # Two models at once would double the peak memory.
        return self._from_cache(changed)

    def level(self, counts: RowCounts, share: float = 1.0) -> Level:
        """The rows whose rate the model is to have, once it has learned this share of the log."""
        wanted = self.start.settings.level
        if self.schema.clock:
            latest = wanted != "all"
        elif wanted == "latest" and not self.job.partial:
            # The last rows stand in for the latest, unless they are just those of one label.
            latest = not is_sorted_by_label(counts.sample, loss_of(self.schema))
        else:
            latest = self.job.partial
        return Level.of(counts.sample, self.schema, latest=latest, share=share)

    def _from_cache(self, plan: Plan) -> Outcome:
        cached = cache_rows(self.start, self.schema, plan)
        plan = cached.plan
        self._check_labels(cached.counts)
        if self.resumed:
            cached = cached.crossed(self.resumed.model.schema)
        elif plan.searches_crosses and (cached.valid or plan.hold_out is None):
            samples = cached.training.sample, cached.valid.sample if cached.valid else None
            crossed = search_crosses(self.start, self.schema, *samples, len(cached.training))
            cached = cached.crossed(crossed)
        return Outcome(self._search_and_refit(cached, plan), plan, cached.counts, cached)

    def _stream(self, plan: Plan) -> tuple[TrainingState, RowCounts]:
        """One pass, straight from the log."""
        job = self.job
        log = share_of(job.log.repeatable(_MAX_KEPT_OF_STREAM), job.ranks, keep_order=True)
        log.threads, _ = divide(log.threads)
        rows = TrainingRows(
            log, self.schema, self.start, job.options.negative_rate, self.start.ripe
        )
        # The model in memory must not have learned half of a batch that is then refused.
        stream = RowStream([*rows.batches()] if job.partial else rows.batches())

        def sample(count: int) -> Batch:
            own, sizes = next_on_all(job.ranks, lambda: first_rows(stream, count))
            if not any(sizes):
                rows.counts()  # This says why there is no row.
            every = in_common([own] if own else [], sizes, job.ranks, self.schema, features=True)
            return first_rows(RowStream(every), count)

        schema = self.resumed.model.schema if self.resumed else self.schema
        if plan.searches_crosses and not self.resumed:
            rows_at_least = self.start.kind.streams_from or 0
            schema = search_crosses(self.start, schema, sample, None, rows_at_least)
        if schema != self.schema:
            stream = RowStream(map(Crossing(self.schema, schema), stream))
        state = self._take_resumed() or _begin(
            self.start.model(schema, sample, plan.weight_unit), STREAM, plan
        )
        every = RowStream(in_common(stream, None, job.ranks, schema))
        self.trainer.finish_pass(state, every, lambda: rows.share_read)
        job.log.unread_columns = log.unread_columns
        state.curve.mark()
        counts = rows.counts()
        self._check_labels(counts)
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
            share = pass_rows / len(cached.everything) if plan.hold_out == "time" else 1.0
            typical = self.level(cached.counts, share)
            stopping = EarlyStopping(cached.valid, typical, pass_rows, limit, state, keep_best)
        self.trainer.make_passes(state, cached.training, limit, stopping)
        state.curve.mark()
        state.position.best_at = state.position.best_at or state.position.done

    def _check_labels(self, counts: RowCounts) -> None:
        job, earlier = self.job, self.start.earlier
        if job.partial or len(counts.one_sided) < len(self.schema.labels):
            return
        name, label = next(iter(counts.one_sided.items()))
        if earlier:
            # A short log of one label may follow earlier training; a long one is half a sorted log.
            if len(self.schema.labels) > 1 or not counts.kept:
                return
            baseline = earlier.learner["baseline"]
            alike = baseline["positives"] if label else baseline["rows"] - baseline["positives"]
            chance = (alike + counts.kept) / (baseline["rows"] + counts.kept)
            if counts.kept * math.log(chance) + math.log(counts.kept) >= _IMPOSSIBLE:
                return
        thinned = " that --negative-rate kept" if job.options.negative_rate < 1 else ""
        raise InputError(
            f"every row of {job.log.name}{thinned} has the same label in {name!r}; a model needs "
            "rows of another class too. To recommend from positives alone, see --recommend"
        )

    def _take_resumed(self) -> TrainingState | None:
        resumed, self.resumed = self.resumed, None
        return resumed


def _begin(model: Model, stage: str, plan: Plan) -> TrainingState:
    position = Position(stage, plan.order.value, plan.hold_out)
    return TrainingState(model, position, Curve(model.loss, list(model.curve)))
