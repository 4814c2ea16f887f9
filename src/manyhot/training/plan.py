"""How a log is learned, once the defaults are filled in."""

from dataclasses import dataclass
from enum import Enum, auto

from manyhot.training.job import Job
from manyhot.training.position import Position
from manyhot.training.start import StartingModel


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
    """

    order: Order
    hold_out: str | None
    searches_crosses: bool
    streams: bool


def make_plan(job: Job, start: StartingModel, resumed: Position | None = None) -> Plan:
    """A run that is `resumed` keeps to the choices that it began with."""
    options = job.options
    hold_out = _hold_out(job, start)
    one_plain_pass = job.valid is None and hold_out is None and options.epochs in (None, 1)
    order = _order(job, follows_log=one_plain_pass and not start.kind.makes_passes)
    if resumed and hold_out:
        hold_out = resumed.hold_out or hold_out
    if resumed and resumed.shuffled and options.shuffle is not False:
        order = Order.SHUFFLED
    searches_crosses = options.searches_crosses
    if searches_crosses is None:
        searches_crosses = start.kind.makes_passes
    return Plan(
        order=order,
        hold_out=hold_out,
        searches_crosses=searches_crosses and not start.earlier,
        # Ranks must know how many rows each has.
        streams=one_plain_pass and order is not Order.SHUFFLED and job.ranks.size == 1,
    )


def _hold_out(job: Job, start: StartingModel) -> str | None:
    """Rows are held out wherever there is something for them to decide."""
    options = job.options
    if job.valid is not None or options.hold_out == "none":
        return None
    if options.hold_out is not None:
        return options.hold_out
    if options.epochs is None:
        makes_passes = start.kind.makes_passes and not job.partial
    else:
        makes_passes = options.epochs > 1
    return "random" if makes_passes or options.searches_crosses else None


def _order(job: Job, *, follows_log: bool) -> Order:
    if job.options.shuffle:
        return Order.SHUFFLED
    if job.partial:
        return Order.AS_GIVEN
    if job.options.shuffle is False:
        return Order.KEPT
    if not follows_log or job.ranks.size > 1:
        return Order.SHUFFLED
    return Order.KEPT if job.log.is_stream else Order.KEPT_UNLESS_SORTED
