"""How a log is learned, once the defaults are filled in."""

from dataclasses import dataclass
from enum import Enum, auto

from manyhot.data.features.schema import Column, Schema
from manyhot.training.first_look import TimeOrder, find_time_order, likely_rows, unit_of_counts
from manyhot.training.job import Job
from manyhot.training.position import Position
from manyhot.training.start import StartingModel

_PASSES_ON_TINY_LOG = 5
# One step cannot take in a row that stands for thousands, so such rows are learned in shares.
_PASSES_ON_COUNTED_ROWS = 10


class Order(Enum):
    """The order in which rows are learned."""

    AS_GIVEN = auto()  # whatever the labels
    KEPT = auto()  # and a log that is sorted by label is refused
    KEPT_UNLESS_SORTED = auto()
    SHUFFLED = auto()


@dataclass(frozen=True)
class Plan:
    """The choices that are made before any row is learned.

    Attributes:
        hold_out: how validation rows are taken from the log, if they are.
        streams: whether the rows are learned as they are read, without a cache.
        is_by_key: whether the rows were grouped, so that their order is that of their values.
        time_order: how the log is in order of time, if it is a whole one and in such an order.
        passes: how many there are if nothing is validated.
        weight_unit: the weight of one row, if weights count rows and the model can use that.
    """

    order: Order
    hold_out: str | None
    searches_crosses: bool
    streams: bool
    is_by_key: bool
    time_order: TimeOrder | None
    passes: int
    weight_unit: float | None

    @property
    def newest_by(self) -> Column | None:
        """The column of times that tells the newest rows, if they are not the last."""
        order = self.time_order
        return None if order is None or order.ends_with_latest else order.column

    @property
    def holds_out_end(self) -> bool:
        """Whether the rows that are held out are the last of the log."""
        order = self.time_order
        if order is not None and order.ends_with_latest and self.hold_out == order.hold_out:
            return True
        return self.hold_out == "time"


def make_plan(job: Job, start: StartingModel, schema: Schema, resumed: Position | None) -> Plan:
    """A run that is `resumed` keeps to the choices that it began with."""
    options = job.options
    weight_unit = unit_of_counts(job.log, schema) if start.kind.has_beliefs else None
    # Grouped rows are not independent, so those held out could not judge the others.
    is_grouped = weight_unit is not None and schema.trials is None
    validates_unasked = start.kind.makes_passes and not is_grouped
    time_order = find_time_order(job.log, schema)
    # The intercept would follow each group's drift, and the key's weights would make up for it.
    starts_anew = time_order is not None and time_order.is_within_groups
    is_long = validates_unasked and not starts_anew and _is_long(job, start, schema)
    makes_passes = validates_unasked and not is_long
    hold_out = _hold_out(job, start, time_order, unasked=makes_passes)
    in_shares = weight_unit is not None and not job.partial and not validates_unasked
    passes = _PASSES_ON_TINY_LOG if hold_out else _PASSES_ON_COUNTED_ROWS if in_shares else 1
    passes = options.epochs or passes
    one_plain_pass = job.valid is None and hold_out is None and passes == 1

    is_by_key = in_shares and time_order is None
    follows_time = start.kind.follows_time and time_order is not None
    shuffles = is_by_key or starts_anew or (makes_passes and not follows_time)
    order = _order(job, shuffles=shuffles, streams=one_plain_pass)
    if resumed and hold_out:
        # Format version 1 did not save its default, which was random.
        hold_out = resumed.hold_out or options.hold_out or "random"
    if resumed and resumed.shuffled and options.shuffle is not False:
        order = Order.SHUFFLED
    searches_crosses = options.searches_crosses
    if searches_crosses is None:
        searches_crosses = is_long or (makes_passes and not one_plain_pass)
    return Plan(
        order=order,
        hold_out=hold_out,
        searches_crosses=searches_crosses and not start.earlier,
        streams=one_plain_pass and order is not Order.SHUFFLED,
        is_by_key=is_by_key,
        time_order=None if job.partial else time_order,
        passes=passes,
        weight_unit=weight_unit,
    )


def _is_long(job: Job, start: StartingModel, schema: Schema) -> bool:
    """Whether a kind that makes passes is to stream this log, since nothing else was asked."""
    options, least = job.options, start.kind.streams_from
    asked = job.valid, options.hold_out, options.epochs, options.shuffle or None
    if least is None or job.partial or job.ranks.size > 1 or any(x is not None for x in asked):
        return False
    return (likely_rows(job.log, schema) or 0) >= least


def _hold_out(
    job: Job, start: StartingModel, time_order: TimeOrder | None, *, unasked: bool
) -> str | None:
    """Rows are held out wherever there is something for them to decide."""
    options = job.options
    if job.valid is not None or options.hold_out == "none":
        return None
    if options.hold_out is not None:
        return options.hold_out
    makes_passes = unasked and not job.partial
    if options.epochs is not None:
        makes_passes = options.epochs > 1
    if not makes_passes and not options.searches_crosses:
        return None
    if time_order is not None:
        return time_order.hold_out
    return "random" if options.shuffle else start.kind.hold_out


def _order(job: Job, *, shuffles: bool, streams: bool) -> Order:
    if job.options.shuffle:
        return Order.SHUFFLED
    if job.partial:
        return Order.AS_GIVEN
    if job.options.shuffle is False:
        return Order.KEPT
    if shuffles:
        return Order.SHUFFLED
    # Of a stream that is learned as it comes, nothing is left to shuffle.
    return Order.KEPT if job.log.is_stream and streams else Order.KEPT_UNLESS_SORTED
