"""The rows of a log, as training takes them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.features.schema import Schema
from manyhot.data.log import Log
from manyhot.data.rows import RowStream
from manyhot.errors import InputError
from manyhot.models.losses import loss_of
from manyhot.ranks import Ranks
from manyhot.training.remarks.leaks import BalancedSample
from manyhot.training.rows.hold_out import HoldOut
from manyhot.training.rows.latest import LatestRows
from manyhot.training.rows.orders import Orders
from manyhot.training.start import StartingModel

_MAX_SAMPLE_FEATURES = 1 << 22
# Each use of the seed has a number, so that its random numbers are its own.
_THINNING = 3


@dataclass(frozen=True)
class RowCounts:
    """What one reading of a log has found, over all ranks.

    Attributes:
        skipped: the rows with no label or weight 0.
        kept: those left after skipping and thinning.
        one_sided: the labels of two classes that have had only one of them.
        ends_in_run: whether their last labels are alike beyond chance.
        is_sorted: whether their order would ruin the model.
        sample: some of this rank's kept rows.
    """

    rows: int
    skipped: int
    kept: int
    one_sided: Sequence[str]
    ends_in_run: bool
    is_sorted: bool
    sample: BalancedSample


class TrainingRows:
    """One reading of a log. It leaves out rows of weight 0, and thins the negatives.

    `latest` is shown the rows that are left.
    """

    def __init__(
        self,
        log: Log,
        schema: Schema,
        start: StartingModel,
        negative_rate: float = 1.0,
        latest: LatestRows | None = None,
    ) -> None:
        self.log = log
        self.rows = 0
        self.share_read: float | None = None
        self._schema = schema
        self._start = start
        self._negative_rate = negative_rate
        self._latest = latest
        self._skipped = 0
        self._kept = 0
        self._sample = BalancedSample()
        earlier = start.earlier.learner["baseline"] if start.earlier else {}
        self._orders = Orders(loss_of(schema), earlier)

    def batches(self) -> Iterator[Batch]:
        return (batch for batch, _ in self.with_priorities(None))

    def with_priorities(self, hold_out: HoldOut | None) -> Iterator[tuple[Batch, Array]]:
        """The rows, each with the number by which the hold-out will choose."""
        start = self._start
        random = np.random.default_rng([start.settings.unsigned_seed, _THINNING, start.rows])
        labels = loss_of(self._schema).label_reader(self._schema)
        for cells, batch in self.log.read(
            self._schema, labels, hold_out.columns if hold_out else ()
        ):
            self.rows += len(batch)
            self.share_read = self.log.share_read(cells)
            wanted = batch.weights > 0
            self._skipped += len(batch) - int(np.count_nonzero(wanted))
            if self._negative_rate < 1:
                wanted &= (batch.labels > 0) | (random.random(len(batch)) < self._negative_rate)
            kept = np.flatnonzero(wanted)
            if len(kept) < len(batch):
                batch = batch.take(kept)
            self._kept += len(batch)
            self._sample.add(batch)
            if self._latest is not None:
                self._latest.add(batch, cells, kept)
            self._orders.add(batch.labels)
            if self._orders.has_rates and start.is_thinned:
                raise InputError(
                    f"--negative-rate and --sampled-at need two classes, but {self.log.name} "
                    "has labels between 0 and 1"
                )
            yield batch, hold_out.priorities(cells, kept) if hold_out else np.zeros(len(kept))

    def counts(self, ranks: Ranks) -> RowCounts:
        """Those of the whole log, once each rank has read its share. Raises if it has no rows."""
        self.log.add_up_bad_rows(ranks)
        own = [self.rows, self._skipped, self._kept, *self._orders.findings()]
        totals = ranks.all_reduce(np.array(own, np.int64)).tolist()
        rows, skipped, kept, in_run, in_order, *by_class = totals
        if not rows:
            raise self.log.no_rows()
        if skipped == rows:
            raise InputError(
                f"every row of {self.log.name} has a weight of zero, so there is nothing to learn"
            )
        pairs = zip(self._schema.labels, np.reshape(by_class, (-1, 2)), strict=True)
        one_sided = [name for name, counts in pairs if not counts.all()]
        return RowCounts(rows, skipped, kept, one_sided, in_run > 0, in_order > 0, self._sample)


def first_rows(rows: RowStream, count: int) -> Batch:
    """A sample of bounded size, which stays in the stream."""
    return rows.sample(count, _MAX_SAMPLE_FEATURES) or Batch.empty()


def unthinned(batch: Batch, negative_rate: float) -> Array:
    """The rows' weights, with each negative standing also for those that were left out."""
    if negative_rate == 1:
        return batch.weights
    return np.where(batch.labels > 0, batch.weights, batch.weights / negative_rate)
