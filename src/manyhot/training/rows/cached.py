"""A log that is read once into a cache, and divided into rows to learn and rows to validate on."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from manyhot.arrays import Array
from manyhot.data.background import in_background
from manyhot.data.batch import Batch
from manyhot.data.features.crossing import Crossing
from manyhot.data.features.schema import Schema
from manyhot.data.log import Log
from manyhot.data.rows import RowStream
from manyhot.errors import InputError
from manyhot.progress import Progress
from manyhot.ranks import Ranks
from manyhot.training.job import Job
from manyhot.training.plan import Order, Plan
from manyhot.training.rows.cache import RowCache
from manyhot.training.rows.hold_out import HoldOut
from manyhot.training.rows.latest import LatestRows, NewestRows
from manyhot.training.rows.reading import RowCounts, TrainingRows, first_rows
from manyhot.training.rows.shares import in_common, share_of
from manyhot.training.start import StartingModel

# Fewer rows than this are all learned, since a fifth of them could judge nothing.
_LEAST_ROWS_TO_SPLIT = 100


@dataclass(frozen=True)
class Rows:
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

    `latest` are those of the log's end, unless its order is that of the labels.
    """

    counts: RowCounts
    is_shuffled: bool
    hold_out: str | None
    everything: Rows
    training: Rows
    valid: Rows | None
    latest: Rows | None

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
            latest=self.latest and replace(self.latest, schema=schema),
        )


def cache_rows(job: Job, start: StartingModel, schema: Schema, plan: Plan) -> CachedRows:
    """Read the job's logs. Each of several ranks caches its own share."""
    options, ranks, seed = job.options, job.ranks, start.settings.seed
    shuffles = plan.order is Order.SHUFFLED

    def own_share(log: Log) -> Log:
        return share_of(log, ranks, keep_order=not shuffles or plan.hold_out == "time")

    def whole(cache: RowCache, negative_rate: float) -> Rows:
        counts = ranks.gather("the numbers of rows", cache.rows)
        return Rows(cache, counts, None, schema, schema, negative_rate, ranks, job.log.threads)

    def in_order(batches: Iterable[Batch]) -> Rows:
        cache = RowCache(None)
        cache.fill((batch, np.zeros(len(batch))) for batch in batches)
        return whole(cache, options.negative_rate * start.sampled_at)

    hold_out = HoldOut(plan.hold_out, schema, seed, ranks) if plan.hold_out else None
    end = NewestRows(plan.newest_by) if plan.newest_by else LatestRows()
    rows = TrainingRows(own_share(job.log), schema, start, options.negative_rate, end)
    cache, counts = _read(job, rows, hold_out, seed + ranks.rank if shuffles else None)
    job.log.unread_columns = rows.log.unread_columns
    must_shuffle = plan.order is Order.KEPT_UNLESS_SORTED and counts.is_sorted
    # The end of a log that is sorted by label could judge nothing.
    must_draw = (
        plan.hold_out == "time"
        and not options.hold_out
        and (counts.is_sorted or counts.ends_in_run)
    )
    if must_shuffle or must_draw:
        shuffles |= must_shuffle
        pieces, cache = cache.pieces(), RowCache(seed + ranks.rank if shuffles else None)
        if must_draw:
            hold_out = drawn = HoldOut("random", schema, seed, ranks)
            pieces = ((batch, drawn.random_priorities(len(batch))) for batch, _ in pieces)
        cache.fill(pieces)
    everything = whole(cache, options.negative_rate * start.sampled_at)
    is_in_order_of_arrival = not (counts.is_sorted or counts.ends_in_run or plan.is_by_key)
    latest = in_order(end.batches()) if is_in_order_of_arrival else None
    cached = CachedRows(
        counts,
        shuffles,
        "random" if must_draw else plan.hold_out,
        everything,
        everything,
        None,
        latest,
    )
    if job.valid is not None:
        valid, _ = _read(job, TrainingRows(own_share(job.valid), schema, start))
        return replace(cached, valid=whole(valid, start.sampled_at))
    if hold_out is None or len(everything) < (1 if options.hold_out else _LEAST_ROWS_TO_SPLIT):
        return cached

    threshold = hold_out.threshold()
    held = in_order(cache.read(0, lambda priorities: priorities >= threshold))
    if len(held) == len(everything):
        raise hold_out.nothing_left()
    training = replace(
        everything,
        counts=np.subtract(everything.counts, held.counts).tolist(),
        wanted=lambda priorities: priorities < threshold,
    )
    if latest is not None and hold_out.is_by_time:
        latest = held
    return replace(cached, training=training, valid=held, latest=latest)


def _read(
    job: Job,
    rows: TrainingRows,
    hold_out: HoldOut | None = None,
    seed: int | None = None,
) -> tuple[RowCache, RowCounts]:
    def announced() -> Iterator[tuple[Batch, Array]]:
        for piece in rows.with_priorities(hold_out):
            job.on_progress(Progress("Reading", rows.rows, rows.share_read))
            yield piece

    cache = RowCache(seed)
    job.ranks.run_on_all("reading", lambda: cache.fill(announced()), InputError)
    return cache, rows.counts(job.ranks)
