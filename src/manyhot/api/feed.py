"""The rows of a log, as training takes them."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from manyhot.api.origin import Origin
from manyhot.api.plan import Training
from manyhot.api.progress import Progress, Report
from manyhot.arrays import Array
from manyhot.data.background import in_background
from manyhot.data.batch import Batch
from manyhot.data.cache import Ranked, RowCache
from manyhot.data.hold_out import HoldOut
from manyhot.data.label_order import LabelOrder
from manyhot.data.log import Log
from manyhot.data.number_order import NumberOrder
from manyhot.data.rows import RowStream, pick
from manyhot.errors import InputError
from manyhot.online.crossing import Pair, find_crosses, with_crosses

# Fewer rows than this are all learned, since a fifth of them could judge nothing.
_LEAST_ROWS_TO_SPLIT = 100
_SAMPLE_FEATURES = 1 << 22


class Feed:
    """One reading of a log. It leaves out rows of weight 0, and thins the negatives."""

    def __init__(self, log: Log, training: Training, origin: Origin) -> None:
        self.log, self._training, self._origin = log, training, origin
        self.rows = self.skipped = self.kept = 0
        self.share: float | None = None
        earlier = origin.targets.rows, origin.targets.positives
        self.order = NumberOrder() if origin.schema.loss == "squared" else LabelOrder(*earlier)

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
            batch = batch if len(kept) == len(batch) else pick(batch, kept)
            self.kept += len(batch)
            self.order.add(batch.labels)
            yield batch, np.zeros(len(kept)) if hold_out is None else hold_out.rank(cells, kept)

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
    """A log read once into a cache, and divided into rows to learn and rows to validate on."""

    def __init__(
        self, feed: Feed, training: Training, origin: Origin, report: Report, *, shuffle: bool
    ) -> None:
        self._origin, self._report, self._threads = origin, report, feed.log.threads
        self.schema = origin.schema
        self._pairs: list[Pair] = []
        self.hold_out = training.hold_out_for(origin.kind)
        seed = origin.settings.seed
        ranker = None if self.hold_out is None else HoldOut(self.hold_out, self.schema, seed)
        self._cache = RowCache(self._announced(feed, ranker), seed if shuffle else None)
        feed.check_both_labels()
        self.all_rows = self.training_rows = self._cache.rows
        self._threshold, self._valid = np.inf, None
        self.valid_negative_rate = training.sampled_at
        if training.valid is not None:
            unthinned = replace(training, negative_rate=1.0, hold_out=None)
            valid = Feed(training.valid, unthinned, origin)
            self._valid = RowCache(self._announced(valid, None), None)
            valid.check_has_rows()
        elif ranker and self.all_rows >= (1 if training.hold_out else _LEAST_ROWS_TO_SPLIT):
            self._threshold = ranker.threshold()
            self.valid_negative_rate *= training.negative_rate
            held = self._cache.read(0, lambda ranks: ranks >= self._threshold)
            self._valid = RowCache(((batch, np.zeros(len(batch))) for batch in held), None)
            self.training_rows -= self._valid.rows
            if not self.training_rows:
                raise ranker.nothing_left()
        self.valid_rows = 0 if self._valid is None else self._valid.rows

    def training(self, number: int) -> Iterator[Batch]:
        """The pass of this `number` over the rows that are not held out."""
        return self._read(number, lambda ranks: ranks < self._threshold)

    def everything(self, number: int) -> Iterator[Batch]:
        return self._read(number, None)

    def valid(self, _: int = 0) -> Iterator[Batch]:
        assert self._valid is not None
        return map(self._crossed, self._valid.read())

    def add_crosses(self) -> None:
        """Search on a sample, which grows with the log."""
        rows = min(max(self.training_rows // 16, 65_536), 500_000)
        samples = [sample_of(RowStream(x), rows) for x in (self.training(0), self.valid())]
        trials = itertools.count(1)

        def tick() -> None:
            self._report(Progress("Trying crosses", next(trials) * len(samples[0])))

        self._pairs = find_crosses(self.schema, samples[0], samples[1], self._origin.settings, tick)
        names = self.schema.names
        found = ((names[a], names[b]) for a, b in self._pairs)
        self.schema = replace(self.schema, crosses=(*self.schema.crosses, *found))

    def _read(self, number: int, wanted: Callable[[Array], Array] | None) -> Iterator[Batch]:
        batches = map(self._crossed, self._cache.read(number, wanted))
        return in_background(batches) if self._threads > 1 else batches

    def _crossed(self, batch: Batch) -> Batch:
        return with_crosses(batch, self._origin.schema, self._pairs)

    def _announced(self, feed: Feed, ranker: HoldOut | None) -> Iterator[Ranked]:
        for ranked in feed.ranked(ranker):
            self._report(Progress("Reading", feed.rows, feed.share))
            yield ranked


def sample_of(rows: RowStream, count: int = 65_536) -> Batch:
    if (sample := rows.sample(count, _SAMPLE_FEATURES)) is None:
        raise InputError("there is no row to learn from")
    return sample
