"""The rows of a log, as training takes them."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from manyhot.arrays import Array
from manyhot.data.background import in_background
from manyhot.data.batch import Batch
from manyhot.data.log import Log
from manyhot.data.rows import RowStream
from manyhot.errors import InputError
from manyhot.progress import Progress, Report
from manyhot.training.cache import Ranked, RowCache
from manyhot.training.crosses import Pair, find_crosses, with_crosses
from manyhot.training.hold_out import HoldOut
from manyhot.training.label_order import LabelOrder
from manyhot.training.number_order import NumberOrder
from manyhot.training.options import Training
from manyhot.training.portions import Portion, SharedHoldOut, in_common
from manyhot.training.start import Origin

# Fewer rows than this are all learned, since a fifth of them could judge nothing.
_LEAST_ROWS_TO_SPLIT = 100
_SAMPLE_FEATURES = 1 << 22


@dataclass
class _OrderOfAll:
    """What the ranks have found of their labels between them. Numbers have no `counts`."""

    counts: list[int]
    is_grouped: bool
    is_sorted: bool


class Feed:
    """One reading of a log. It leaves out rows of weight 0, and thins the negatives."""

    def __init__(self, log: Log, training: Training, origin: Origin) -> None:
        self.log, self._training, self._origin = log, training, origin
        self.rows = self.skipped = self.kept = 0
        self.share: float | None = None
        earlier = origin.targets.rows, origin.targets.positives
        self._order = NumberOrder() if origin.schema.loss == "squared" else LabelOrder(*earlier)
        self.order: NumberOrder | LabelOrder | _OrderOfAll = self._order

    def batches(self) -> Iterator[Batch]:
        return (batch for batch, _ in self.ranked(None))

    def ranked(self, hold_out: HoldOut | None) -> Iterator[Ranked]:
        origin, rate = self._origin, self._training.negative_rate
        random = np.random.default_rng([origin.settings.seed % 2**64, 3, origin.rows])
        keep = self._training.kept_columns
        for cells, batch in self.log.read(origin.schema, labelled=True, keep=keep):
            wanted = batch.weights > 0
            self.rows, self.share = self.rows + len(batch), self.log.share_read(cells)
            self.skipped += len(batch) - int(np.count_nonzero(wanted))
            if rate < 1:
                wanted &= (batch.labels > 0) | (random.random(len(batch)) < rate)
            kept = np.flatnonzero(wanted)
            batch = batch if len(kept) == len(batch) else batch.take(kept)
            self.kept += len(batch)
            self._order.add(batch.labels)
            yield batch, np.zeros(len(kept)) if hold_out is None else hold_out.rank(cells, kept)

    def add_up(self) -> None:
        """Once each rank has read its portion, make the counts those of the whole log."""
        order = self._order
        own = [self.rows, self.skipped, self.kept, order.is_grouped, order.is_sorted]
        own += order.counts if isinstance(order, LabelOrder) else []
        totals = self._training.ranks.all_reduce(np.array(own, np.int64)).tolist()
        self.rows, self.skipped, self.kept, grouped, in_order, *counts = totals
        self.order = _OrderOfAll(counts, grouped > 0, in_order > 0)

    def check_has_rows(self) -> None:
        if not self.rows:
            raise self.log.no_rows()
        if self.skipped == self.rows:
            raise InputError(
                f"every row of {self.log.name} has weight 0, so there is nothing to learn"
            )

    def check_both_labels(self) -> None:
        """A short log of one label may follow earlier training; a long one is half a sorted log."""
        self.check_has_rows()
        order, origin = self.order, self._origin
        if isinstance(order, NumberOrder) or self._training.partial or 0 not in order.counts:
            return
        if not origin.rows or order.is_sorted:
            thinned = " that --negative-rate kept" * (self._training.negative_rate < 1)
            raise InputError(
                f"every row of {self.log.name}{thinned} has the same label in "
                f"{origin.schema.label!r}; a model needs rows of both"
            )


class Split:
    """A log read once into a cache, and divided into rows to learn and rows to validate on.

    Each of several ranks caches its own portion, and the numbers of rows are those of all.
    """

    def __init__(
        self, feed: Feed, training: Training, origin: Origin, report: Report, *, shuffle: bool
    ) -> None:
        self._origin, self._report, self._threads = origin, report, feed.log.threads
        self.schema = origin.schema
        self._pairs: list[Pair] = []
        self.hold_out = training.hold_out_for(origin.kind)
        seed, ranks, ranker = origin.settings.seed, training.ranks, None
        self._ranks, self._keep_order = ranks, not shuffle or self.hold_out == "time"
        if self.hold_out is not None:
            ranker = SharedHoldOut(self.hold_out, self.schema, seed, ranks)
        self._cache = self._cached(feed, ranker, seed + ranks.rank if shuffle else None)
        feed.check_both_labels()
        self.all_rows, held_rows = ranks.total(self._cache.rows), 0
        if not self.all_rows:
            raise InputError(f"--negative-rate left no row of {feed.log.name} to learn from")
        self._threshold, self._valid = np.inf, None
        self.valid_negative_rate = training.sampled_at
        if training.valid is not None:
            unthinned = replace(training, negative_rate=1.0, hold_out=None)
            valid = Feed(training.valid, unthinned, origin)
            self._valid = self._cached(valid, None, None)
            valid.check_has_rows()
        elif ranker and self.all_rows >= (1 if training.hold_out else _LEAST_ROWS_TO_SPLIT):
            self._threshold = ranker.threshold()
            self.valid_negative_rate *= training.negative_rate
            held = self._cache.read(0, lambda priorities: priorities >= self._threshold)
            self._valid = RowCache(((batch, np.zeros(len(batch))) for batch in held), None)
            if ranks.total(held_rows := self._valid.rows) == self.all_rows:
                raise ranker.nothing_left()
        own = self._cache.rows, self._cache.rows - held_rows, self._valid.rows if self._valid else 0
        counts = zip(*ranks.gather("the numbers of rows", own), strict=True)
        self._all_counts, self._training_counts, self._valid_counts = counts
        self.training_rows, self.valid_rows = sum(self._training_counts), sum(self._valid_counts)

    def training(self, number: int, *, features: bool = False) -> Iterator[Batch]:
        """The pass of this `number` over the rows that are not held out."""
        own = self._read(number, lambda priorities: priorities < self._threshold)
        return in_common(own, self._training_counts, self._ranks, features=features)

    def everything(self, number: int) -> Iterator[Batch]:
        return in_common(self._read(number, None), self._all_counts, self._ranks)

    def valid(self, _: int = 0, *, features: bool = False) -> Iterator[Batch]:
        assert self._valid is not None
        own = map(self._crossed, self._valid.read())
        return in_common(own, self._valid_counts, self._ranks, features=features)

    def sample(self) -> Batch:
        """The first rows to learn, the same on every rank."""
        return sample_of(RowStream(self.training(0, features=True)))

    def add_crosses(self) -> None:
        """Search on a sample, which grows with the log."""
        rows = min(max(self.training_rows // 16, 65_536), 500_000)
        sources = self.training(0, features=True), self.valid(features=True)
        samples = [sample_of(RowStream(source), rows) for source in sources]
        trials = itertools.count(1)

        def tick() -> None:
            self._report(Progress("Trying crosses", next(trials) * len(samples[0])))

        pairs = find_crosses(self.schema, samples[0], samples[1], self._origin.settings, tick)
        # Hosts of different makes may round differently.
        self._pairs = [(a, b) for a, b in self._ranks.gather("the crosses", pairs)[0]]
        names = self.schema.names
        found = ((names[a], names[b]) for a, b in self._pairs)
        self.schema = replace(self.schema, crosses=(*self.schema.crosses, *found))

    def _read(self, number: int, wanted: Callable[[Array], Array] | None) -> Iterator[Batch]:
        batches = map(self._crossed, self._cache.read(number, wanted))
        return in_background(batches) if self._threads > 1 else batches

    def _crossed(self, batch: Batch) -> Batch:
        return with_crosses(batch, self._origin.schema, self._pairs)

    def _cached(self, feed: Feed, ranker: HoldOut | None, seed: int | None) -> RowCache:
        if self._ranks.size > 1:
            feed.log = Portion(feed.log, self._ranks, keep_order=self._keep_order)
        caches: list[RowCache] = []
        rows = self._announced(feed, ranker)
        self._ranks.run_on_all("reading", lambda: caches.append(RowCache(rows, seed)), InputError)
        feed.add_up()
        return caches[0]

    def _announced(self, feed: Feed, ranker: HoldOut | None) -> Iterator[Ranked]:
        for ranked in feed.ranked(ranker):
            self._report(Progress("Reading", feed.rows, feed.share))
            yield ranked


def sample_of(rows: RowStream, count: int = 65_536) -> Batch:
    if (sample := rows.sample(count, _SAMPLE_FEATURES)) is None:
        raise InputError("there is no row to learn from")
    return sample
