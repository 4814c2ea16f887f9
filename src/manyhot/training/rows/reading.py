"""The rows of a log, as training takes them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from manyhot.arrays import Array, weighted_sum
from manyhot.data.batch import Batch
from manyhot.data.features.schema import Schema
from manyhot.data.log import Log
from manyhot.data.rows import RowStream
from manyhot.errors import InputError
from manyhot.models.losses import loss_of
from manyhot.models.losses.loss import Loss
from manyhot.training.rows.delay import Ripe
from manyhot.training.rows.hold_out import HoldOut
from manyhot.training.rows.order import label_columns
from manyhot.training.rows.sample import Sample, Sampling
from manyhot.training.start import StartingModel

_MAX_SAMPLE_FEATURES = 1 << 22
# Each use of the seed has a number, so that its random numbers are its own.
_THINNING = 3


@dataclass(frozen=True)
class RowCounts:
    """What one reading of a log has found, over all ranks.

    Attributes:
        rows: all but those that `--label-delay` leaves to other runs.
        waiting: those that it leaves to later ones, or that have no time.
        skipped: the rows with no label or weight 0.
        kept: those left after skipping and thinning, which `sample` is of.
        one_sided: the labels of two classes that have had only one of them, with that one.
    """

    rows: int
    waiting: int
    skipped: int
    kept: int
    one_sided: Mapping[str, int]
    sample: Sample


@dataclass
class TrainingRows:
    """One reading of a log. It leaves out rows of weight 0 or not `ripe`, and thins negatives."""

    log: Log
    schema: Schema
    start: StartingModel
    negative_rate: float = 1.0
    ripe: Ripe | None = None

    def __post_init__(self) -> None:
        self.rows = 0
        self.share_read: float | None = None
        self._waiting = 0
        self._skipped = 0
        self._kept = 0
        # For each label, the rows in which it is above 0, and those in which it is below 1.
        self._sides = np.zeros((2, len(self.schema.labels)), np.int64)
        self._sampling = Sampling(self.schema, self.start.job.ranks)

    def batches(self) -> Iterator[Batch]:
        return (batch for batch, _ in self.with_priorities(None))

    def with_priorities(self, hold_out: HoldOut | None) -> Iterator[tuple[Batch, Array]]:
        """The rows, each with the number by which the hold-out will choose."""
        start, schema = self.start, self.schema
        random = np.random.default_rng([start.settings.unsigned_seed, _THINNING, start.rows])
        labels = loss_of(schema).label_reader(schema)
        columns = [schema.clock.name] if schema.clock else []
        columns += hold_out.columns if hold_out else []
        for cells, batch in self.log.read(schema, labels, columns):
            self.share_read = self.log.share_read(cells)
            wanted = self._count(batch)
            if self.negative_rate < 1:
                wanted &= (batch.labels > 0) | (random.random(len(batch)) < self.negative_rate)
            kept = np.flatnonzero(wanted)
            if len(kept) < len(batch):
                batch = batch.take(kept)
            self._take_note(batch)
            priorities = (
                hold_out.priorities(batch, cells, kept) if hold_out else np.zeros(len(kept))
            )
            yield batch, priorities

    def counts(self) -> RowCounts:
        """The whole log's counts, once each rank has read its share. Raises if it has no rows."""
        ranks = self.start.job.ranks
        self.log.add_up_bad_rows(ranks)
        own = np.array([self.rows, self._waiting, self._skipped, self._kept], np.int64)
        rows, waiting, skipped, kept = ranks.all_reduce(own).tolist()
        name = self.log.name
        if not rows and self.ripe:
            raise InputError(f"--label-delay leaves no new row of {name} to learn from yet")
        if not rows:
            raise self.log.no_rows()
        if skipped == rows:
            raise InputError(
                f"every row of {name} has a weight of zero, so there is nothing to learn"
            )
        loss = loss_of(self.schema)
        one_sided = {}
        if loss.has_classes and not loss.has_coupled_outputs:
            sides = zip(self.schema.labels, *ranks.all_reduce(self._sides), strict=True)
            one_sided = {x: int(above > 0) for x, above, below in sides if not (above and below)}
        return RowCounts(rows, waiting, skipped, kept, one_sided, self._sampling.finish())

    def _count(self, batch: Batch) -> Array:
        """Returns which of the rows are to be learned."""
        wanted = batch.weights > 0
        rows = len(batch)
        if self.ripe and batch.times is not None:
            is_ripe = self.ripe.holds(batch.times)
            wanted &= is_ripe
            rows = int(np.count_nonzero(is_ripe))
            learned = int(np.count_nonzero(batch.times <= self.ripe.after))
            self._waiting += len(batch) - rows - learned
        self.rows += rows
        self._skipped += rows - int(np.count_nonzero(wanted))
        return wanted

    def _take_note(self, batch: Batch) -> None:
        self._kept += len(batch)
        self._sampling.add(batch)
        labels = batch.labels
        self._sides[0] += np.count_nonzero(labels > 0, 0 if labels.ndim > 1 else None)
        self._sides[1] += np.count_nonzero(labels < 1, 0 if labels.ndim > 1 else None)
        if self.start.is_thinned and (labels % 1 > 0).any():
            raise InputError(
                f"--negative-rate and --sampled-at need two classes, but {self.log.name} "
                "has labels between 0 and 1"
            )


def first_rows(rows: RowStream, count: int) -> Batch:
    """A sample of bounded size, which stays in the stream."""
    return rows.sample(count, _MAX_SAMPLE_FEATURES) or Batch.empty()


def mean_labels(loss: Loss, rows: Batch, negative_rate: float) -> Array:
    """For each output, what a constant would predict."""
    labels = label_columns(loss, rows.labels)
    weights = unthinned(rows, negative_rate)
    known = np.maximum(weighted_sum(weights, ~np.isnan(labels)), np.finfo(float).tiny)
    means: Array = weighted_sum(weights, np.nan_to_num(labels)) / known
    return means


def unthinned(batch: Batch, negative_rate: float) -> Array:
    """The rows' weights, with each negative standing also for those that were left out."""
    if negative_rate == 1:
        return batch.weights
    return np.where(batch.labels > 0, batch.weights, batch.weights / negative_rate)
