"""A log that is read once into a cache, and divided into rows to learn and rows to validate on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from manyhot.arrays import Array
from manyhot.data.background import in_background
from manyhot.data.batch import Batch
from manyhot.data.features.crossing import Crossing
from manyhot.data.features.schema import Schema
from manyhot.data.rows import RowStream
from manyhot.errors import InputError
from manyhot.progress import Progress
from manyhot.ranks import Ranks
from manyhot.training.plan import Order, Plan, revised
from manyhot.training.rows.cache import RowCache
from manyhot.training.rows.hold_out import HoldOut
from manyhot.training.rows.reading import RowCounts, TrainingRows, first_rows
from manyhot.training.rows.shares import in_common, share_of
from manyhot.training.start import StartingModel

# Fewer rows than this are all learned, since a fifth of them could judge nothing.
_LEAST_ROWS_TO_SPLIT = 100


@dataclass(frozen=True)
class RowSubset:
    """Some of the rows of a cache, over all ranks.

    Attributes:
        counts: how many of them each rank has.
        wanted: chooses them by their priorities.
        read_as: the schema by which they were cached.
        schema: the model's, which may end with more crosses.
        negative_rate: the share of the negatives that they hold.
    """

    cache: RowCache
    counts: Sequence[int]
    wanted: Callable[[Array], Array] | None
    read_as: Schema
    schema: Schema
    negative_rate: float
    ranks: Ranks
    threads: int

    def __len__(self) -> int:
        return sum(self.counts)

    def read(self, number: int = 0, *, features: bool = False) -> Iterator[Batch]:
        """The pass of this `number`. `shares.in_common` explains `features`."""
        batches = self.cache.read(number, self.wanted)
        own: Iterator[Batch] = map(Crossing(self.read_as, self.schema), batches)
        if self.threads > 1:
            own = in_background(own)
        return in_common(own, self.counts, self.ranks, self.schema, features=features)

    def sample(self, count: int) -> Batch:
        """The first rows, the same on every rank."""
        return first_rows(RowStream(self.read(features=True)), count)


@dataclass(frozen=True)
class CachedRows:
    """A log's rows. `valid` are those held out of `everything`, or those of a log of their own.

    `plan` is the one that was followed, which may have changed once all rows were known.
    """

    counts: RowCounts
    plan: Plan
    everything: RowSubset
    training: RowSubset
    valid: RowSubset | None

    @property
    def held_out(self) -> int:
        return len(self.everything) - len(self.training)

    def crossed(self, schema: Schema) -> "CachedRows":
        """The same rows for a schema that ends with more crosses."""
        return replace(
            self,
            everything=replace(self.everything, schema=schema),
            training=replace(self.training, schema=schema),
            valid=self.valid and replace(self.valid, schema=schema),
        )


def cache_rows(start: StartingModel, schema: Schema, plan: Plan) -> CachedRows:
    """Read the job's logs. Each of several ranks caches its own share."""
    job, options, ranks = start.job, start.job.options, start.job.ranks
    seed = start.settings.seed + ranks.rank
    keeps_order = plan.order is not Order.SHUFFLED or plan.holds_out_by_place

    def whole(cache: RowCache, negative_rate: float = options.negative_rate) -> RowSubset:
        counts = ranks.gather("the numbers of rows", cache.rows)
        kept_rate = negative_rate * start.sampled_at
        return RowSubset(cache, counts, None, schema, schema, kept_rate, ranks, job.log.threads)

    def hold_out_of(plan: Plan) -> HoldOut | None:
        if plan.hold_out is None:
            return None
        by_place = plan.holds_out_by_place
        return HoldOut(plan.hold_out, schema, start.settings.seed, ranks, by_place=by_place)

    hold_out = hold_out_of(plan)
    log = share_of(job.log, ranks, keep_order=keeps_order)
    rows = TrainingRows(log, schema, start, options.negative_rate, start.ripe)
    cache, counts = _read(rows, hold_out, seed if plan.order is Order.SHUFFLED else None)
    job.log.unread_columns = log.unread_columns
    if not counts.kept:
        raise InputError(f"--negative-rate left no row of {job.log.name} to learn from")
    changed = revised(plan, start, schema, counts.sample)
    if changed != plan:
        pieces, cache = cache.pieces(), RowCache(seed if changed.order is Order.SHUFFLED else None)
        if changed.holds_out_by_place != plan.holds_out_by_place and (
            drawn := hold_out_of(changed)
        ):
            hold_out = drawn
            pieces = ((batch, drawn.drawn_priorities(batch)) for batch, _ in pieces)
        cache.fill(pieces)
    if changed.order is Order.BY_TIME:
        cache.sort_by_time(seed, counts.sample)
    everything = whole(cache)
    cached = CachedRows(counts, changed, everything, everything, None)
    if job.valid is not None:
        log = share_of(job.valid, ranks, keep_order=keeps_order)
        valid, _ = _read(TrainingRows(log, replace(schema, clock=None), start))
        return replace(cached, valid=whole(valid, 1.0))
    if hold_out is None or len(everything) < (1 if options.hold_out else _LEAST_ROWS_TO_SPLIT):
        return cached

    threshold = hold_out.threshold()
    kept_apart = RowCache(None)
    late = cache.read(0, lambda priorities: priorities >= threshold)
    kept_apart.fill((batch, np.zeros(len(batch))) for batch in late)
    held = whole(kept_apart)
    if len(held) == len(everything):
        raise hold_out.nothing_left()
    training = replace(
        everything,
        counts=np.subtract(everything.counts, held.counts).tolist(),
        wanted=lambda priorities: priorities < threshold,
    )
    return replace(cached, training=training, valid=held)


def _read(
    rows: TrainingRows, hold_out: HoldOut | None = None, seed: int | None = None
) -> tuple[RowCache, RowCounts]:
    job = rows.start.job

    def announced() -> Iterator[tuple[Batch, Array]]:
        for piece in rows.with_priorities(hold_out):
            job.on_progress(Progress("Reading", rows.rows, rows.share_read))
            yield piece

    cache = RowCache(seed)
    job.ranks.run_on_all("reading", lambda: cache.fill(announced()), InputError)
    return cache, rows.counts()
