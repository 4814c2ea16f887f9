"""How a log is learned, once the defaults are filled in."""

import math
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.features.schema import Schema
from manyhot.data.kernels.examples import cross_ids
from manyhot.data.rows import RowStream
from manyhot.errors import InputError
from manyhot.models.losses import loss_of
from manyhot.training.rows.order import is_sorted_by_label, misleads
from manyhot.training.rows.reading import TrainingRows, first_rows
from manyhot.training.rows.sample import DAY, STRAY_SHARE, Sample
from manyhot.training.start import StartingModel
from manyhot.training.state import STREAM, Position

_PASSES_ON_TINY_LOG = 5
# One step cannot take in a row that stands for thousands, so such rows are learned in shares.
_PASSES_ON_COUNTED_ROWS = 10
# Enough to show grouped rows, and to tell about how long the log is.
_FIRST_ROWS = 20_000
# Counts are whole multiples of the least, this varied and this uneven.
_LEAST_DISTINCT_COUNTS = 5
_LEAST_TOP_COUNT = 10
_ROUNDING = 1e-6


class Order(Enum):
    """The order in which rows are learned."""

    GIVEN = "as given"
    BY_TIME = "by time"
    SHUFFLED = "shuffled"


@dataclass(frozen=True)
class Plan:
    """The choices that are made before any row is learned.

    Attributes:
        hold_out: how validation rows are taken from the log, if they are.
        holds_out_by_place: whether those are the last rows, where no clock tells rows apart.
        passes: how many there are if nothing is validated.
        streams: whether the rows are learned as they are read, without a cache.
        weight_unit: the weight of one row, if weights count rows and the model can use that.
        was_misled: whether the given order has been found to mislead.
    """

    order: Order
    hold_out: str | None
    holds_out_by_place: bool
    searches_crosses: bool
    passes: int
    streams: bool
    weight_unit: float | None
    was_misled: bool = False


def make_plan(start: StartingModel, schema: Schema, resumed: Position | None) -> Plan:
    """A run that is `resumed` keeps to the choices that it began with."""
    job, options, kind = start.job, start.job.options, start.kind
    head = _Head(start, schema)
    weight_unit = _weight_unit(start, schema, head) if kind.has_beliefs else None
    # Grouped rows are not independent, so those held out could not judge the others.
    is_grouped = weight_unit is not None and schema.trials is None
    validates_unasked = kind.makes_passes and not is_grouped
    is_long = validates_unasked and _is_long(start, head)
    makes_passes = validates_unasked and not is_long
    hold_out = _hold_out(start, schema, unasked=makes_passes)
    in_shares = weight_unit is not None and not job.partial and not validates_unasked
    passes = _PASSES_ON_TINY_LOG if hold_out else _PASSES_ON_COUNTED_ROWS if in_shares else 1
    passes = options.epochs or passes
    one_plain_pass = job.valid is None and hold_out is None and passes == 1

    if options.shuffle is not None or job.partial:
        order = Order.SHUFFLED if options.shuffle else Order.GIVEN
    elif one_plain_pass and not makes_passes:
        order = Order.GIVEN
    elif schema.clock and kind.follows_time:
        order = Order.BY_TIME
    else:
        order = Order.SHUFFLED if makes_passes or in_shares else Order.GIVEN
    if resumed:
        order = Order(resumed.order) if options.shuffle is not False else order
        # Format version 1 did not save its default, which was random.
        hold_out = hold_out and (resumed.hold_out or options.hold_out or "random")
    searches_crosses = options.searches_crosses
    if searches_crosses is None:
        searches_crosses = is_long or (makes_passes and not one_plain_pass)
    return Plan(
        order=order,
        hold_out=hold_out,
        holds_out_by_place=hold_out == "time" and (not schema.clock or kind.hold_out == "time"),
        searches_crosses=searches_crosses and not start.earlier,
        passes=passes,
        streams=resumed.stage == STREAM if resumed else one_plain_pass and order is Order.GIVEN,
        weight_unit=weight_unit,
    )


def revised(plan: Plan, start: StartingModel, schema: Schema, sample: Sample) -> Plan:
    """The plan, once all rows have been read. It raises if they must keep a ruinous order."""
    job, options, loss = start.job, start.job.options, loss_of(schema)
    if job.partial:
        return plan
    if plan.holds_out_by_place and not options.hold_out and is_sorted_by_label(sample, loss):
        hold_out = plan.hold_out if schema.clock else "random"
        plan = replace(plan, hold_out=hold_out, holds_out_by_place=False, was_misled=True)
    if plan.order is Order.BY_TIME and start.kind.makes_passes and _is_one_day(sample, schema):
        # In order of time every hour would be new, and the network would learn the day's course.
        return replace(plan, order=Order.SHUFFLED)
    if plan.order is not Order.GIVEN:
        return plan
    # Either option says that the order of the rows stands in for a clock.
    trusts_order = options.shuffle is False
    trusts_order |= start.settings.level == "latest" and not schema.clock
    if not (is_sorted_by_label if trusts_order else misleads)(sample, loss):
        return plan
    if options.shuffle is False:
        raise InputError(
            f"the rows of {job.log.name} are sorted or grouped by label, which would ruin the "
            "model; pass --shuffle, which goes through temporary files"
        )
    order = Order.BY_TIME if schema.clock else Order.SHUFFLED
    return replace(plan, order=order, streams=False, was_misled=True)


def _is_one_day(sample: Sample, schema: Schema) -> bool:
    span = sample.time_at(1 - STRAY_SHARE) - sample.time_at(STRAY_SHARE)
    return schema.clock is not None and schema.clock.holds_times and span <= DAY


class _Head:
    """The first rows of a log, which are read only if a choice depends on them."""

    def __init__(self, start: StartingModel, schema: Schema) -> None:
        ahead = start.job.log.repeatable()
        ahead.threads = 1  # No thread may go on reading a stream.
        self._reading = TrainingRows(ahead, schema, start)

    @cached_property
    def rows(self) -> Batch:
        return first_rows(RowStream(self._reading.batches()), _FIRST_ROWS)

    @property
    def likely_rows(self) -> float:
        """About how many the whole log has. A stream counts as short."""
        share = self._reading.share_read if len(self.rows) else None
        return self._reading.rows / share if share else 0


def _weight_unit(start: StartingModel, schema: Schema, head: _Head) -> float | None:
    """The weight of one row, if the log's weights say how many equal rows each stands for."""
    job = start.job
    if not job.log.has_weights(schema):
        return None
    if schema.trials is not None and schema.weight is None:
        # Beside a number, trials are an exposure, whose unit says nothing.
        return 1.0 if loss_of(schema).has_classes else None
    if job.options.counts is not None:
        return 1.0 if job.options.counts else None
    rows = head.rows
    if not _look_like_counts(rows.weights):
        return None
    # A mean stands for its whole group, which leaves no twin to show the grouping.
    may_be_means = not loss_of(schema).has_classes or bool((rows.labels % 1 > 0).any())
    is_counted = (may_be_means and not start.kind.makes_passes) or _are_grouped(rows)
    return float(rows.weights.min()) if is_counted else None


def _is_long(start: StartingModel, head: _Head) -> bool:
    """Whether a kind that makes passes is to stream this log, since nothing else was asked."""
    job, options, least = start.job, start.job.options, start.kind.streams_from
    asked = job.valid, options.hold_out, options.epochs, options.shuffle or None
    if least is None or job.partial or job.log.is_stream or any(x is not None for x in asked):
        return False
    return head.likely_rows >= least


def _hold_out(start: StartingModel, schema: Schema, *, unasked: bool) -> str | None:
    """Rows are held out wherever there is something for them to decide."""
    job, options = start.job, start.job.options
    if job.valid is not None or options.hold_out == "none":
        return None
    if options.hold_out is not None:
        return options.hold_out
    makes_passes = unasked and not job.partial
    if options.epochs is not None:
        makes_passes = options.epochs > 1
    if not makes_passes and not options.searches_crosses:
        return None
    if schema.clock:
        return "time"
    return "random" if options.shuffle else start.kind.hold_out


def _look_like_counts(weights: Array) -> bool:
    """Counts of equal rows, as GROUP BY gives them, and not weights that stress a row."""
    distinct = np.unique(weights)
    if len(distinct) < _LEAST_DISTINCT_COUNTS:
        return False
    counts = distinct / distinct[0]
    are_whole = np.allclose(counts, counts.round(), rtol=0, atol=_ROUNDING)
    return bool(are_whole and counts[-1] >= _LEAST_TOP_COUNT)


def _are_grouped(rows: Batch) -> bool:
    """Whether rows with equal features differ in their label more often than not.

    By chance they would agree at least as often, but grouping has merged those that agree.
    """
    hashes = np.empty(len(rows.ids), np.int64)
    cross_ids(rows.ids, rows.fields.astype(np.int64) << 32 | rows.values.view(np.uint32), hashes)
    features = np.diff(np.append(0, hashes.cumsum())[rows.offsets])
    labels = np.nan_to_num(rows.labels, nan=-1).astype(np.float64).view(np.int64)
    pairs, agreeing = _equal_pairs(features), _equal_pairs(features, labels)
    # The margin keeps a few chance twins from deciding.
    return pairs - agreeing > agreeing + math.sqrt(len(rows)) / 2


def _equal_pairs(*columns: Array) -> int:
    counts = np.unique(np.column_stack(columns), axis=0, return_counts=True)[1]
    return int((counts * (counts - 1)).sum()) // 2
